//! A planned program as text.

use std::fmt::{self, Display, Formatter};

use tensorlift_loops::{Launch, Place, Program, Step};

use super::{printable, scaled};

/// Shows each entry point's steps, and the memory that they use.
pub struct Plan<'a>(pub &'a Program);

/// A kernel's symbol, without the model's prefix.
pub fn kernel_name(program: &Program, kernel: usize) -> String {
    format!("{}_{kernel}", program.kernels[kernel].name)
}

impl Display for Plan<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let program = self.0;
        let weights = scaled(program.weight_bytes as f64, "B");
        writeln!(
            out,
            "{} kernels, {weights} of weights",
            program.kernels.len()
        )?;
        for procedure in &program.procedures {
            writeln!(out, "\nentry {}", printable(&procedure.name))?;
            for (role, slots) in [("input", &procedure.inputs), ("output", &procedure.outputs)] {
                for (index, slot) in slots.iter().enumerate() {
                    let name = printable(&slot.port.name);
                    writeln!(out, "  {role}{index} = {name}: {}", slot.ty)?;
                }
            }
            let (shared, each) = (&procedure.scratch_bytes, &procedure.workspace_bytes);
            writeln!(out, "  scratch: {shared} bytes, and {each} for each worker")?;
            self.steps(out, &procedure.steps, "  ")?;
        }
        Ok(())
    }
}

impl Plan<'_> {
    fn steps(&self, out: &mut Formatter<'_>, steps: &[Step], indent: &str) -> fmt::Result {
        let deeper = format!("{indent}  ");
        for step in steps {
            out.write_str(indent)?;
            match step {
                Step::Launch(launch) => self.launch(out, launch, indent)?,
                Step::Require { margin, message } => {
                    writeln!(out, "require {margin} >= 0, {message:?}")?;
                }
                Step::Check { condition, message } => {
                    writeln!(out, "check {}, {message:?}", place(condition))?;
                }
                Step::Bind { symbol, source, .. } => {
                    writeln!(out, "{} = load {}", symbol.name(), place(source))?;
                }
                Step::Assign(values) => {
                    let each = values
                        .iter()
                        .map(|(to, value)| format!("{} = {value}", to.name()));
                    writeln!(out, "{}", each.collect::<Vec<_>>().join("; "))?;
                }
                Step::Reserve { block, bytes, .. } => {
                    writeln!(out, "reserve {bytes} bytes in heap{block}")?;
                }
                Step::Entropy { destination, bytes } => {
                    writeln!(out, "draw {bytes} random bytes to {}", place(destination))?;
                }
                Step::If {
                    condition,
                    then,
                    otherwise,
                } => {
                    writeln!(out, "if {}", place(condition))?;
                    self.steps(out, then, &deeper)?;
                    writeln!(out, "{indent}else")?;
                    self.steps(out, otherwise, &deeper)?;
                }
                Step::Loop {
                    counter,
                    limit,
                    condition,
                    body,
                    ..
                } => {
                    write!(out, "for {} below {limit}", counter.name())?;
                    if let Some(condition) = condition {
                        write!(out, " while {}", place(condition))?;
                    }
                    writeln!(out)?;
                    self.steps(out, body, &deeper)?;
                }
            }
        }
        Ok(())
    }

    fn launch(&self, out: &mut Formatter<'_>, launch: &Launch, indent: &str) -> fmt::Result {
        let sizes = launch.sizes.iter().map(ToString::to_string);
        let arguments: Vec<String> = launch.buffers.iter().map(place).chain(sizes).collect();
        let name = kernel_name(self.0, launch.kernel);
        writeln!(
            out,
            "{name}({}), tasks: {}",
            arguments.join(", "),
            launch.tasks
        )?;
        if !launch.labels.is_empty() {
            writeln!(out, "{indent}  # {}", printable(&launch.labels.join(", ")))?;
        }
        Ok(())
    }
}

fn place(place: &Place) -> String {
    match place {
        Place::Input(index) => format!("input{index}"),
        Place::Output(index) => format!("output{index}"),
        Place::Weights(offset) => format!("weights[{offset}]"),
        Place::State(offset) => format!("state[{offset}]"),
        Place::Scratch(offset) => format!("scratch[{offset}]"),
        Place::Workspace => "workspace".into(),
        Place::Heap(block) => format!("heap{block}"),
    }
}
