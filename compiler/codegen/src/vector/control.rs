//! Branches and loops.

use cranelift_codegen::ir::{Block, BlockArg, InstBuilder, Type, Value, types};

use super::{Emitter, Parts, Vector, Word, common_period};

impl Emitter<'_> {
    fn block(&self, types: impl IntoIterator<Item = Type>) -> (Block, Parts) {
        let mut builder = self.builder();
        let block = builder.create_block();
        let append = |ty| builder.append_block_param(block, ty);
        (block, types.into_iter().map(append).collect())
    }

    fn block_like(&self, values: &[Value]) -> (Block, Parts) {
        let types: Vec<Type> = values.iter().map(|&value| self.type_of(value)).collect();
        self.block(types)
    }

    fn jump(&self, block: Block, values: &[Value]) {
        self.builder().ins().jump(block, &arguments(values));
    }

    fn branch(&self, condition: Word, then: (Block, &[Value]), otherwise: (Block, &[Value])) {
        let condition = self.condition(condition);
        let (first, second) = (arguments(then.1), arguments(otherwise.1));
        let mut builder = self.builder();
        builder
            .ins()
            .brif(condition, then.0, &first, otherwise.0, &second);
    }

    /// Continues in `block`, to which all branches have been emitted.
    fn enter(&self, block: Block) {
        let mut builder = self.builder();
        builder.seal_block(block);
        builder.switch_to_block(block);
    }

    /// Emits `arm(true)` for when `condition` is not zero and `arm(false)` for when it is, and merges
    /// their results.
    pub fn if_else(&self, condition: Word, mut arm: impl FnMut(bool) -> Parts) -> Parts {
        if let Word::Known(condition) = condition {
            return arm(condition != 0);
        }
        let (then, otherwise) = (self.block([]).0, self.block([]).0);
        self.branch(condition, (then, &[]), (otherwise, &[]));
        self.enter(then);
        let values = arm(true);
        let (merge, merged) = self.block_like(&values);
        self.jump(merge, &values);
        self.enter(otherwise);
        self.jump(merge, &arm(false));
        self.enter(merge);
        merged
    }

    /// Runs `body` with a counter at `start`, `start + step`, ..., while that is below `end`.
    pub fn counted_loop(&self, start: Word, end: Word, step: i64, body: impl FnOnce(Word)) {
        if let (Word::Known(first), Word::Known(end)) = (start, end) {
            if first >= end {
                return;
            } else if first.saturating_add(step) >= end {
                return body(start);
            }
        }
        let (header, counter) = self.block([types::I64]);
        let (exit, _) = self.block([]);
        let first = [self.word(start)];
        match self.less(start, end) {
            Word::Known(_) => self.jump(header, &first),
            entered => self.branch(entered, (header, &first), (exit, &[])),
        }
        self.builder().switch_to_block(header);
        let counter = Word::Register(counter[0]);
        body(counter);
        let next = self.add(counter, Word::Known(step));
        let carried = [self.word(next)];
        self.branch(self.less(next, end), (header, &carried), (exit, &[]));
        self.builder().seal_block(header);
        self.enter(exit);
    }
}

fn arguments(values: &[Value]) -> Vec<BlockArg> {
    values.iter().map(|&value| value.into()).collect()
}

impl<'e> Vector<'e> {
    /// The `usual` vectors, unless some lane of this condition is true: then what `rare` gives,
    /// out of line. All have lanes of one width, and none has a longer period than the condition.
    pub fn rarely<const N: usize>(
        self,
        usual: [Self; N],
        rare: impl FnOnce() -> [Self; N],
    ) -> [Self; N] {
        let emitter = self.emitter;
        let count = self.period();
        let values = flatten(usual, count);
        let (cold, _) = emitter.block([]);
        let (merge, merged) = emitter.block_like(&values);
        emitter.builder().set_cold_block(cold);
        emitter.branch(self.any(), (cold, &[]), (merge, &values));
        emitter.enter(cold);
        emitter.jump(merge, &flatten(rare(), count));
        emitter.enter(merge);
        unflatten(usual, &merged)
    }

    /// Applies `step` to `state` until no lane of the condition that it gives is true, and at least
    /// once. All have lanes of one width, and `step` reads no vector with a longer period.
    pub fn iterate<const N: usize>(
        state: [Self; N],
        step: impl FnOnce([Self; N]) -> ([Self; N], Self),
    ) -> [Self; N] {
        let emitter = state[0].emitter;
        let count = common_period(&state);
        let initial = flatten(state, count);
        let (header, current) = emitter.block_like(&initial);
        let (exit, _) = emitter.block([]);
        emitter.jump(header, &initial);
        emitter.builder().switch_to_block(header);
        let (next, again) = step(unflatten(state, &current));
        let carried = flatten(next, count);
        emitter.branch(again.any(), (header, &carried), (exit, &[]));
        emitter.builder().seal_block(header);
        emitter.enter(exit);
        next
    }
}

fn flatten<const N: usize>(vectors: [Vector<'_>; N], count: usize) -> Parts {
    let parts = vectors.into_iter().flat_map(|vector| vector.parts(count));
    parts.collect()
}

fn unflatten<'e, const N: usize>(like: [Vector<'e>; N], values: &[Value]) -> [Vector<'e>; N] {
    let count = values.len() / N;
    std::array::from_fn(|index| {
        let parts = values[index * count..][..count].iter().copied();
        like[index].emitter.vector(like[index].dtype, parts)
    })
}
