//! `tensorlift run`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::flags::{ModelFlags, RunFlags};
use super::job::{Job, Missing, borrow};
use super::progress::spinning;
use crate::report::printable;
use crate::{Array, files};

/// Runs a model once
#[derive(Args)]
#[command(after_help = "\
Examples:
  tensorlift run model.onnx --input image=images.npy
  tensorlift run model.so --input images.npy --output result.npz")]
pub struct Run {
    /// An ONNX file, a shared object (.so) or a test folder
    model: PathBuf,
    /// An .npz file for the outputs, or a .npy file for the only one [default: print them]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Uses the interpreter, and generates no code
    #[arg(long)]
    interpret: bool,
    #[command(flatten)]
    run: RunFlags,
    #[command(flatten)]
    flags: ModelFlags,
}

impl Run {
    pub fn execute(self, out: &mut dyn Write) -> Result<()> {
        let outputs = spinning("running", || self.outputs())?;
        if let Some(path) = &self.output {
            return Ok(files::write_tensors(path, &outputs)?);
        }
        for (name, array) in &outputs {
            writeln!(
                out,
                "{}: {}{:?}",
                printable(name),
                array.dtype(),
                array.shape()
            )?;
            writeln!(out, "{array}")?;
        }
        Ok(())
    }

    fn outputs(&self) -> Result<Vec<(String, Array)>> {
        let job = Job::open(&self.model, &self.flags, &self.run, Missing::Refuse)?;
        let inputs = &job.data[0].inputs;
        if self.interpret {
            let graph = job.graph()?;
            let names = graph.entries[0]
                .outputs
                .iter()
                .map(|port| port.name.clone());
            return Ok(names
                .zip(crate::interpret(graph, &job.options, inputs)?)
                .collect());
        }
        let mut session = job.session()?;
        let outputs = session.run(&borrow(inputs))?;
        let names = session.entry().outputs.iter().map(|port| port.name.clone());
        Ok(names.zip(outputs).collect())
    }
}
