//! Compares compiled code with the unoptimised interpreter on random graphs.
//!
//! `docs/testing.md` tells how to run it for longer, and what to do with a failure.

mod case;
mod dice;
mod emulator;
mod generate;
mod host;
mod judge;
mod noise;
mod precision;
mod shrink;
mod subject;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tensorlift_graph::Graph;

use judge::{HASTY, Judge, THOROUGH};
use subject::Subject;

/// How many graphs an ordinary run tries. It compiles each for one processor, in turn.
const QUICK_GRAPHS: u64 = 600;

/// A run stops after this many failures.
const MAX_FAILURES: usize = 3;

fn setting<T: std::str::FromStr>(name: &str) -> Option<T> {
    let text = std::env::var(format!("TENSORLIFT_RANDOM_{name}")).ok()?;
    Some(
        text.parse()
            .unwrap_or_else(|_| panic!("TENSORLIFT_RANDOM_{name} cannot be `{text}`")),
    )
}

fn subjects() -> Vec<Subject> {
    let mut subjects = Subject::all();
    if let Some(names) = setting::<String>("SUBJECTS") {
        subjects.retain(|subject| names.split(',').any(|name| name == subject.name));
    }
    assert!(!subjects.is_empty(), "there is nothing to test");
    subjects
}

/// The first subject that is wrong, and how. Fails if the case itself is not valid.
fn find_fault(
    graph: &Graph,
    subjects: &[Subject],
    runs: usize,
) -> Result<Option<(Subject, String)>, String> {
    let mut judge = Judge::new(graph)?;
    Ok(subjects.iter().find_map(|&subject| {
        let verdict = subject
            .run(graph, &judge.inputs)
            .and_then(|found| judge.compare(&found, runs));
        Some((subject, verdict.err()?))
    }))
}

/// Shrinks a failing case, writes it to a file and describes it.
fn report(seed: u64, graph: Graph, subject: Subject) -> String {
    let fault = |graph: &Graph, runs| find_fault(graph, &[subject], runs).ok().flatten();
    let shrink = |runs| shrink::shrink(graph.clone(), &mut |graph| fault(graph, runs).is_some());
    let hasty = Some(shrink(HASTY)).filter(|small| fault(small, THOROUGH).is_some());
    let small = hasty.unwrap_or_else(|| shrink(THOROUGH));
    let cause =
        fault(&small, THOROUGH).map_or("it fails only now and then".into(), |fault| fault.1);
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("seed_{seed}.txt"));
    std::fs::write(&path, small.to_string()).unwrap();
    format!(
        "{} on {}: {cause}\n{small:.6}",
        path.display(),
        subject.name
    )
}

#[test]
fn random_graphs_compile_to_what_the_interpreter_computes() {
    let (subjects, first) = (subjects(), setting("SEED").unwrap_or(0));
    let end = setting("SECONDS").map(|seconds| Instant::now() + Duration::from_secs(seconds));
    let (mut seed, mut failures) = (first, Vec::new());
    while end.map_or(seed < first + QUICK_GRAPHS, |end| Instant::now() < end)
        && failures.len() < MAX_FAILURES
    {
        let graph = generate::generate(seed);
        let in_turn = [subjects[0], subjects[seed as usize % subjects.len()]];
        let chosen = if end.is_some() || subjects.len() <= 2 {
            &subjects[..]
        } else {
            &in_turn
        };
        match find_fault(&graph, chosen, THOROUGH) {
            Ok(fault) => failures.extend(fault.map(|(subject, _)| report(seed, graph, subject))),
            Err(cause) => failures.push(format!("the generator is wrong at seed {seed}: {cause}")),
        }
        seed += 1;
    }
    println!("tried {} graphs, with seeds {first}..{seed}", seed - first);
    println!("kernels: {:?}", subject::SCHEDULED.lock().unwrap());
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}

#[test]
fn graphs_that_once_failed_are_right() {
    check_folder("tests/random/regressions");
}

/// These have sizes that random graphs seldom reach.
#[test]
fn graphs_made_for_each_schedule_are_right() {
    check_folder("tests/random/schedules");
}

fn check_folder(path: &str) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    let paths = match setting::<PathBuf>("FILE") {
        Some(path) => vec![path],
        None => folder
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .collect(),
    };
    let subjects = subjects();
    let failures = paths.iter().filter_map(|path| {
        let graph: Graph = std::fs::read_to_string(path).unwrap().parse().unwrap();
        assert!(
            !case::Call::all(&graph).is_empty(),
            "{} makes no call",
            path.display()
        );
        let (subject, cause) = find_fault(&graph, &subjects, THOROUGH).unwrap()?;
        Some(format!("{} on {}: {cause}", path.display(), subject.name))
    });
    let failures: Vec<String> = failures.collect();
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}

#[test]
fn random_graphs_survive_printing_and_parsing() {
    for seed in 0..100 {
        let text = generate::generate(seed).to_string();
        assert_eq!(
            text.parse::<Graph>().unwrap().to_string(),
            text,
            "seed {seed}"
        );
    }
}
