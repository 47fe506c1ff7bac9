//! Finds the paddings that need not be stored, because their one user can leave those taps out.

use rustc_hash::FxHashMap;
use tensorlift_graph::{Array, Dim, Graph, Monoid, Op, Symbol, Value, Window};
use tensorlift_kernel::{Action, Clip, estimate};
use tensorlift_loops::Target;

use super::layout::Layouts;
use super::uses::{Uses, beneath_views};

/// Each group of outputs that meets the padding of a line has code of its own.
const WIDEST_PADDING: usize = 16;

/// Each line is a task.
const FEWEST_LINES: f64 = 4.0;

/// How a depthwise convolution or a pool reads the operand of its padding.
pub(super) struct Clipping {
    /// The axis that lies innermost, and has no window.
    channel: usize,
    /// Each axis with a window, outermost first, and the padding before it.
    windows: Vec<(usize, Window, usize)>,
}

/// By the padding.
pub(super) fn find_all(
    graph: &Graph,
    uses: &Uses,
    layouts: &Layouts,
    target: &Target,
) -> FxHashMap<Value, Clipping> {
    let find = |pad| Some((pad, Clipping::of(graph, uses, layouts, target, pad)?));
    graph.values().filter_map(find).collect()
}

fn constant(graph: &Graph, value: Value) -> Option<&Array> {
    match &graph[beneath_views(graph, value)].op {
        Op::Constant(array) => Some(array),
        _ => None,
    }
}

/// The windows of `user` along every axis, and the fill that leaves its results as they are.
fn windows_of(graph: &Graph, user: Value) -> Option<(Vec<Window>, u64)> {
    let (node, dtype) = (&graph[user], graph.dtype(graph[user].operands[0]));
    match &node.op {
        Op::Pool { monoid, windows } => Some((windows.clone(), monoid.identity(dtype))),
        Op::Convolve(convolution) => {
            let filter = graph.shape(node.operands[1]);
            (filter[0] == convolution.groups as i64 && filter[1] == 1).then_some(())?;
            // Zero times a weight that is not finite would be NaN.
            let weights = constant(graph, node.operands[1])?;
            weights
                .bits()
                .all(|bits| weights.dtype().decode(bits).is_finite())
                .then_some(())?;

            let windows = [vec![Window::UNIT; 2], convolution.windows(filter)].concat();
            Some((windows, Monoid::Sum.identity(dtype)))
        }
        _ => None,
    }
}

impl Clipping {
    /// For a kernel over `axes` that reads the padding of a `source` at `index`: where that is in the
    /// source, and what keeps the kernel inside it.
    pub fn apply(
        &self,
        source: &[Dim],
        axes: &[Symbol],
        mut index: Vec<Dim>,
    ) -> (Vec<Dim>, Action) {
        let mut clips = Vec::new();
        for (axis, window, before) in &self.windows {
            let [output, tap] = [true, false].map(|is_output| {
                let mut symbols = index[*axis].symbols().into_iter();
                symbols
                    .find(|symbol| axes.contains(symbol) == is_output)
                    .expect("a window has an output and a tap")
            });
            clips.push(Clip {
                output,
                tap,
                stride: window.stride,
                dilation: window.dilation,
                before: *before,
                length: source[*axis].clone(),
            });
            index[*axis] = &index[*axis] - *before;
        }
        let channel = index[self.channel]
            .as_symbol()
            .expect("the channels have no window")
            .clone();
        (index, Action::Clip { channel, clips })
    }

    fn of(
        graph: &Graph,
        uses: &Uses,
        layouts: &Layouts,
        target: &Target,
        pad: Value,
    ) -> Option<Clipping> {
        let Op::Pad(paddings) = &graph[pad].op else {
            return None;
        };
        let user = *uses.users(pad).first().filter(|_| uses.has_only(pad, 1))?;
        (graph[user].operands.first() == Some(&pad)).then_some(())?;
        let (source, fill) = (
            graph[pad].operands[0],
            constant(graph, graph[pad].operands[1])?,
        );
        let (windows, neutral) = windows_of(graph, user)?;
        fill.bits().all(|bits| bits == neutral).then_some(())?;

        let (shape, mut order) = (graph.shape(user), layouts.order(graph, source));
        order.retain(|&axis| graph.shape(pad)[axis] != 1);
        let channel = order.pop().filter(|&axis| windows[axis] == Window::UNIT)?;
        let mut clipped = Vec::new();
        for (axis, padding) in paddings.iter().enumerate() {
            let [before, after] = [padding.before.as_usize()?, padding.after.as_usize()?];
            let is_window =
                windows[axis].size.as_usize().filter(|&size| size > 0)? > 1 && shape[axis] != 1;
            (before.max(after) <= if is_window { WIDEST_PADDING } else { 0 }).then_some(())?;
            clipped.extend(is_window.then(|| (axis, windows[axis].clone(), before)));
        }
        clipped.sort_by_key(|clip| order.iter().position(|&axis| axis == clip.0));
        let (along, window, _) = clipped.last()?;
        let others = order.iter().filter(|&axis| axis != along);
        let suits = estimate(&shape[channel]) >= target.lanes() as f64
            && others.map(|&axis| estimate(&shape[axis])).product::<f64>() >= FEWEST_LINES
            && window.size.as_usize()? < target.registers() / 2
            && graph.shape(source)[*along].as_usize()? > 0
            && shape[*along].as_usize()? > 0;
        suits.then_some(Clipping {
            channel,
            windows: clipped,
        })
    }
}
