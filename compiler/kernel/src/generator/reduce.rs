//! Reductions: across lanes where a reduced axis is contiguous, and otherwise lane by lane.

use tensorlift_graph::{Dim, Monoid, Scalar, Symbol};
use tensorlift_loops::{Instruction, Register, Variable};

use super::{Generator, Span};
use crate::{Expr, Id, estimate, extent};

/// How many terms one accumulator adds before its sum is set aside, which bounds rounding errors.
const TERMS_PER_BLOCK: usize = 512;

/// A value that costs this many cycles is cheaper to save than to compute twice.
const STASH_CYCLES: f64 = 5.0;

/// A row of values in the workspace.
pub(super) struct Stash {
    buffer: usize,
    axis: Symbol,
    filled: bool,
}

#[derive(Clone, Copy)]
struct Reduction<'a> {
    monoid: Monoid,
    body: Id,
    /// The reduced axis that is in the lanes, if one is.
    lane: Option<&'a Symbol>,
}

impl Generator {
    /// How many machine vectors of `root` to compute at once, to hide latencies without spilling.
    pub fn interleaving(&self, root: Id) -> usize {
        let nodes = self.formula.reach(&[root]);
        let widest = nodes
            .iter()
            .filter(|&&id| !self.formula.free(id).is_empty())
            .map(|&id| self.formula.dtype(id).size())
            .max();
        let heavy = self.formula.arithmetic_cycles(root) > 4.0;
        let vectors = if heavy {
            self.target.registers() / 8
        } else {
            4
        };
        if widest > Some(4) {
            vectors / 2
        } else {
            vectors
        }
    }

    pub(super) fn reduce(&mut self, id: Id, monoid: Monoid, axes: &[Symbol], body: Id) -> Register {
        let across_lanes = !self.varies(id);
        let result = self.scoped(|this| {
            if across_lanes {
                this.leave_lanes();
            }
            axes.iter().for_each(|axis| this.unbind(axis));
            let lane = if across_lanes {
                this.best_reduction_lane(axes, body).0
            } else {
                None
            };
            let mut order: Vec<&Symbol> = axes.iter().collect();
            order.sort_by_key(|&axis| (Some(axis) == lane, -this.stride_along(body, axis) as i64));
            let spans: Vec<Span> = order.into_iter().map(Span::whole).collect();
            let lanewise = this.fold_spans(Reduction { monoid, body, lane }, &spans);
            if lane.is_some() {
                this.fold_lanes(monoid, lanewise)
            } else {
                lanewise
            }
        });
        for id in self.formula.reach_in_one_loop(&[body]) {
            self.stashes
                .entry(id)
                .and_modify(|stash| stash.filled = true);
        }
        result
    }

    /// All lanes of one machine vector combined, in every lane.
    pub fn fold_lanes(&mut self, monoid: Monoid, vector: Register) -> Register {
        self.define(self.kind(vector), Instruction::Fold(monoid, vector))
    }

    /// The largest step that a load of `root` takes along `axis`.
    pub fn stride_along(&self, root: Id, axis: &Symbol) -> f64 {
        let positions = self
            .formula
            .reach(&[root])
            .into_iter()
            .filter_map(|id| self.formula[id].position());
        positions
            .filter_map(|at| at.value.slope(axis))
            .map(|slope| estimate(&slope).abs())
            .fold(0.0, f64::max)
    }

    fn accumulator(&mut self, reduction: Reduction, lanes: usize) -> Variable {
        let dtype = self.formula.dtype(reduction.body);
        let identity = self.vector(
            dtype,
            lanes,
            Instruction::Constant(reduction.monoid.identity(dtype)),
        );
        self.variable(identity)
    }

    /// Folds the body over `spans`, of which the last is in the lanes if any is.
    fn fold_spans(&mut self, reduction: Reduction, spans: &[Span]) -> Register {
        self.hoist(&[reduction.body]);
        let Some((span, inner)) = spans.split_first() else {
            return self.value(reduction.body);
        };
        if reduction.lane == Some(&span.axis) {
            return self.fold_run(reduction, span);
        }
        let dtype = self.formula.dtype(reduction.body);
        let total = self.accumulator(reduction, self.width());
        let add = |this: &mut Self, spans: &[Span]| {
            let part = this.fold_spans(reduction, spans);
            this.update(total, reduction.monoid.combine(dtype), &[part]);
        };
        if self.is_blocked(reduction, &span.length) {
            self.repeat(&span.length.ceil_div(TERMS_PER_BLOCK), |this, index| {
                add(
                    this,
                    &[&[span.block(&index, TERMS_PER_BLOCK)], inner].concat(),
                )
            });
        } else {
            self.each(span, |this| {
                if inner.is_empty() {
                    this.accumulate(reduction, total)
                } else {
                    add(this, inner)
                }
            });
        }
        self.read(total)
    }

    /// Whether this many terms may be too many for one accumulator.
    fn is_blocked(&self, reduction: Reduction, terms: &Dim) -> bool {
        reduction.monoid == Monoid::Sum
            && self.formula.dtype(reduction.body).is_float()
            && terms.bounds().1 > TERMS_PER_BLOCK as i64
    }

    /// Gives one machine vector whose lanes are still to be folded.
    fn fold_run(&mut self, reduction: Reduction, span: &Span) -> Register {
        let (lanes, vectors) = (self.lanes, self.interleaving(reduction.body));
        let dtype = self.formula.dtype(reduction.body);
        let (mut wide, mut rest) = (Vec::new(), span.clone());
        let length = span.length.as_usize();
        if length.is_none_or(|length| !(1..2 * vectors * lanes).contains(&length)) {
            let total = self.accumulator(reduction, lanes);
            if span.length.bounds().1 >= (vectors * lanes) as i64 {
                rest = self.fold_pieces(reduction, span, vectors * lanes, total);
            }
            if rest.length.as_constant().is_none() {
                self.each_chunk(&rest, vectors, &mut |this| {
                    this.accumulate(reduction, total)
                });
                return self.read(total);
            }
            wide.push(self.read(total));
        }
        // No loop is opened, so these terms need no accumulator.
        self.each_chunk(&rest, vectors, &mut |this| {
            let term = this.value(reduction.body);
            let term = this.widen(term, this.width());
            let identity = Instruction::Constant(reduction.monoid.identity(dtype));
            let identity = this.vector(dtype, lanes, identity);
            wide.push(this.in_used_lanes(term, identity));
        });
        self.combine_machine_vectors(reduction.monoid.combine(dtype), &wide)
    }

    /// Folds each whole piece of `width` positions into `total`, and returns what is left of the span.
    fn fold_pieces(
        &mut self,
        reduction: Reduction,
        span: &Span,
        width: usize,
        total: Variable,
    ) -> Span {
        let function = reduction.monoid.combine(self.formula.dtype(reduction.body));
        let pieces = self.resolve(&span.length).floor_div(width);
        let fold = |this: &mut Self, first: Dim, count: &Dim| {
            let part = this.accumulator(reduction, width);
            let block = Span {
                axis: span.axis.clone(),
                start: first * width + &span.start,
                length: count * width,
            };
            this.whole_pieces(&block, width, |this, piece| {
                this.bind_lanes(&piece, width);
                this.accumulate(reduction, part);
            });
            let part = this.read(part);
            let part = this.combine_machine_vectors(function, &[part]);
            this.update(total, function, &[part]);
        };
        if self.is_blocked(reduction, &pieces) {
            self.repeat(&pieces.ceil_div(TERMS_PER_BLOCK), |this, index| {
                let first = index * TERMS_PER_BLOCK;
                let count = (&pieces - &first).minimum(TERMS_PER_BLOCK);
                fold(this, first, &count);
            });
        } else {
            self.branch_less(&Dim::ZERO, &pieces, &mut |this, any| {
                if any {
                    fold(this, Dim::ZERO, &pieces);
                }
            });
        }
        span.after(&(pieces * width))
    }

    fn combine_machine_vectors(&mut self, function: Scalar, wide: &[Register]) -> Register {
        let (mut parts, lanes) = (Vec::new(), self.lanes);
        for &vector in wide {
            let firsts = (0..self.shape(vector).1).step_by(lanes);
            parts.extend(firsts.map(|first| self.shuffle(&[vector], first..first + lanes)));
        }
        self.combine_all(function, parts)
    }

    /// Combines at least one vector, as a balanced tree.
    pub fn combine_all(&mut self, function: Scalar, mut parts: Vec<Register>) -> Register {
        while parts.len() > 1 {
            let combine = |pair: &[Register]| {
                if let [only] = pair {
                    *only
                } else {
                    self.map(function, pair)
                }
            };
            parts = parts.chunks(2).map(combine).collect();
        }
        parts[0]
    }

    /// `chosen` in the lanes that the present chunk uses, and `otherwise` in the rest.
    fn in_used_lanes(&mut self, chosen: Register, otherwise: Register) -> Register {
        self.mask().map_or(chosen, |mask| {
            self.define(
                self.kind(chosen),
                Instruction::Blend {
                    mask,
                    chosen,
                    otherwise,
                },
            )
        })
    }

    fn accumulate(&mut self, reduction: Reduction, total: Variable) {
        let Reduction { monoid, body, lane } = reduction;
        let (function, operands) = match self.formula[body].clone() {
            Expr::Map(Scalar::Mul, factors)
                if monoid == Monoid::Sum && !self.stashes.contains_key(&body) =>
            {
                (
                    Scalar::MulAdd,
                    factors.iter().map(|&factor| self.value(factor)).collect(),
                )
            }
            _ => (
                monoid.combine(self.formula.dtype(body)),
                vec![self.value(body)],
            ),
        };
        let old = self.read(total);
        let mut new = self.map(function, &[&operands[..], &[old]].concat());
        if lane.is_some() {
            new = self.in_used_lanes(new, old);
        }
        self.assign(total, new);
    }

    /// Arranges that costly values which several loops over `axis` need are computed by the first only.
    pub fn plan_stashes(&mut self, root: Id, axis: &Symbol) {
        let formula = &self.formula;
        let body_along_axis = |id| match &formula[id] {
            Expr::Reduce { axes, body, .. } if axes.contains(axis) => {
                Some((axes.len() == 1, *body))
            }
            _ => None,
        };
        let (simple, bodies): (Vec<bool>, Vec<Id>) = formula
            .reach(&[root])
            .into_iter()
            .filter_map(body_along_axis)
            .unzip();
        if simple.contains(&false) || estimate(&extent(axis)) * 4.0 > self.target.l2_bytes as f64 {
            return;
        }
        let loops: Vec<Id> = bodies.into_iter().chain([root]).collect();
        let needs: Vec<Vec<Id>> = loops
            .iter()
            .map(|&body| formula.reach_in_one_loop(&[body]))
            .collect();
        let mut chosen: Vec<Id> = Vec::new();
        for (position, &body) in loops.iter().enumerate() {
            let worthwhile = |id: Id| {
                formula.depends(id, axis)
                    && needs[..position]
                        .iter()
                        .any(|earlier| earlier.contains(&id))
                    && formula.arithmetic_cycles(id) >= STASH_CYCLES
            };
            let reached = formula.reach_through(&[body], |id| {
                !worthwhile(id) && formula[id].bound_axes().is_empty()
            });
            chosen.extend(reached.into_iter().filter(|&id| worthwhile(id)));
        }
        for id in chosen {
            if !self.stashes.contains_key(&id) {
                let buffer = self.padded_buffer(&extent(axis), self.formula.dtype(id));
                self.stashes.insert(
                    id,
                    Stash {
                        buffer,
                        axis: axis.clone(),
                        filled: false,
                    },
                );
            }
        }
    }

    pub(super) fn is_stashed(&self, id: Id) -> bool {
        self.stashes.get(&id).is_some_and(|stash| stash.filled)
    }

    pub(super) fn stash(&mut self, id: Id, value: Register) {
        if let Some(Stash {
            buffer,
            axis,
            filled: false,
        }) = self.stashes.get(&id)
        {
            self.store(*buffer, &Dim::from(axis).into(), value);
        }
    }

    pub(super) fn unstash(&mut self, id: Id) -> Register {
        let Stash { buffer, axis, .. } = &self.stashes[&id];
        self.load(*buffer, &Dim::from(axis).into(), self.formula.dtype(id))
    }
}
