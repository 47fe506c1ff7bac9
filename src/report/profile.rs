//! Where a call's time goes, launch by launch.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tensorlift_runtime::{Event, LaunchInfo};

use super::{microseconds, printable, table};

/// What one core can do at best.
#[derive(Clone, Copy)]
pub struct Limits {
    pub peak_gflops: f64,
    pub cache_gbps: f64,
    pub memory_gbps: f64,
}

/// Gathers the events of many calls.
#[derive(Default)]
pub struct Profile {
    rows: BTreeMap<usize, Row>,
    latest: Vec<Event>,
}

/// One launch. All but `seconds` describe the latest call.
#[derive(Default)]
struct Row {
    /// For each call, the time of all its runs.
    seconds: Vec<f64>,
    work: Work,
}

#[derive(Clone, Copy, Default)]
struct Work {
    runs: u64,
    threads: usize,
    operations: f64,
    traffic: f64,
}

impl Profile {
    /// Adds the events of one call.
    pub fn add(&mut self, events: Vec<Event>) {
        self.rows
            .values_mut()
            .for_each(|row| row.work = Work::default());
        for event in &events {
            let Row { seconds, work } = self.rows.entry(event.launch).or_default();
            if work.runs == 0 {
                seconds.push(0.0);
            }
            *seconds.last_mut().expect("just pushed") += event.duration.as_secs_f64();
            work.runs += 1;
            work.threads = work.threads.max(event.threads);
            work.operations += event.operations as f64;
            work.traffic += event.traffic as f64;
        }
        self.latest = events;
    }

    /// Each launch of the latest call, with its median time.
    fn medians(&self) -> Vec<(usize, f64, Work)> {
        let ran = self.rows.iter().filter(|(_, row)| row.work.runs > 0);
        let median = |(&launch, row): (&usize, &Row)| (launch, median(&row.seconds), row.work);
        ran.map(median).collect()
    }

    /// A row for each launch, in the order of the program.
    pub fn table(&self, launches: &[LaunchInfo], limits: Limits) -> String {
        let medians = self.medians();
        let total: f64 = medians.iter().map(|(_, seconds, _)| seconds).sum();
        let row = |name: &str, seconds: f64, work: Work, nodes: String| {
            let rate = |amount: f64| amount / seconds.max(1e-9) / 1e9;
            let (gflops, gbps) = (rate(work.operations), rate(work.traffic));
            let percent = |part: f64, whole: f64| format!("{:.0}%", 100.0 * part / whole);
            let cores = work.threads.max(1) as f64;
            vec![
                name.to_owned(),
                work.runs.to_string(),
                microseconds(seconds),
                format!("{:.1}%", 100.0 * seconds / total.max(1e-9)),
                format!("{gflops:.1}"),
                percent(gflops, limits.peak_gflops * cores),
                format!("{gbps:.1}"),
                match gbps > limits.memory_gbps * cores {
                    true => "cached".into(),
                    false => percent(gbps, limits.memory_gbps * cores),
                },
                nodes,
            ]
        };
        let heading = [
            "kernel",
            "runs",
            "us",
            "share",
            "GFLOP/s",
            "of peak",
            "GB/s",
            "of memory",
            "nodes",
        ];
        let mut rows = vec![heading.map(String::from).to_vec()];
        let mut all = Work::default();
        for &(launch, seconds, work) in &medians {
            let info = &launches[launch];
            rows.push(row(&info.kernel, seconds, work, abridged(&info.labels)));
            all.runs += work.runs;
            all.threads = all.threads.max(work.threads);
            all.operations += work.operations;
            all.traffic += work.traffic;
        }
        rows.push(row("all", total, all, String::new()));
        let Limits {
            peak_gflops,
            cache_gbps,
            memory_gbps,
        } = limits;
        format!(
            "{}\nOne core peaks at {peak_gflops:.0} GFLOP/s, and reads {cache_gbps:.0} GB/s from \
             its L2 cache and {memory_gbps:.0} GB/s from memory.\n",
            table("<>>>>>>><", &rows)
        )
    }

    /// The same figures for scripts, with every node's name.
    pub fn json(&self, launches: &[LaunchInfo]) -> Value {
        let row = |(launch, seconds, work): (usize, f64, Work)| {
            json!({
                "kernel": launches[launch].kernel,
                "nodes": launches[launch].labels,
                "runs": work.runs,
                "threads": work.threads,
                "median_us": seconds * 1e6,
                "operations": work.operations,
                "bytes": work.traffic,
            })
        };
        self.medians().into_iter().map(row).collect()
    }

    /// The latest call in Chrome's trace event format.
    pub fn trace(&self, launches: &[LaunchInfo]) -> Value {
        let slice = |event: &Event| {
            json!({
                "name": launches[event.launch].kernel,
                "ph": "X",
                "pid": 0,
                "tid": 0,
                "ts": event.start.as_secs_f64() * 1e6,
                "dur": event.duration.as_secs_f64() * 1e6,
                "args": {
                    "nodes": launches[event.launch].labels,
                    "threads": event.threads,
                    "operations": event.operations,
                    "bytes": event.traffic,
                },
            })
        };
        let events: Value = self.latest.iter().map(slice).collect();
        json!({ "traceEvents": events, "displayTimeUnit": "ns" })
    }
}

/// The middle one of samples, of which there is at least one.
pub fn median(samples: &[f64]) -> f64 {
    *samples
        .to_vec()
        .select_nth_unstable_by(samples.len() / 2, f64::total_cmp)
        .1
}

/// As many names as fit a line, and how many more there are. Exporters name nodes like paths, so
/// the folders that a name shares with the one before it are left out.
fn abridged(names: &[String]) -> String {
    const WIDTH: usize = 80;
    let mut text = names.first().cloned().unwrap_or_default();
    for (index, pair) in names.windows(2).enumerate() {
        let mut folders = pair[1].rmatch_indices('/').map(|(at, _)| &pair[1][..=at]);
        let shared = folders.find(|folder| pair[0].starts_with(folder));
        let rest = &pair[1][shared.map_or(0, str::len)..];
        if text.len() + rest.len() > WIDTH {
            text += &format!(" +{}", names.len() - 1 - index);
            break;
        }
        text += &format!(", {rest}");
    }
    printable(&text)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use expect_test::expect;

    use super::*;

    #[test]
    fn a_row_adds_up_a_calls_runs_and_takes_the_median_of_calls() {
        let event = |launch, microseconds, operations, traffic| Event {
            launch,
            start: Duration::ZERO,
            duration: Duration::from_micros(microseconds),
            threads: 1,
            operations,
            traffic,
        };
        let mut profile = Profile::default();
        for time in [15, 900, 14] {
            let product = event(0, time, 1_600_000, 75_000);
            profile.add(vec![product.clone(), product, event(1, 10, 0, 850_000)]);
        }
        let launch = |kernel: &str, labels: &[&str]| LaunchInfo {
            kernel: kernel.into(),
            labels: labels.iter().map(|&label| label.into()).collect(),
        };
        let launches = [
            launch("product", &["/a/b/MatMul", "/a/b/Add", "/a/c/Relu"]),
            launch("map", &["copy", &"long".repeat(30), "next"]),
        ];
        let limits = Limits {
            peak_gflops: 200.0,
            cache_gbps: 100.0,
            memory_gbps: 50.0,
        };
        expect![[r"
            kernel   runs    us   share  GFLOP/s  of peak  GB/s  of memory  nodes
            product     2  30.0   75.0%    106.7      53%   5.0        10%  /a/b/MatMul, Add, c/Relu
            map         1  10.0   25.0%      0.0       0%  85.0     cached  copy +2
            all         3  40.0  100.0%     80.0      40%  25.0        50%

            One core peaks at 200 GFLOP/s, and reads 100 GB/s from its L2 cache and 50 GB/s from memory.
        "]]
        .assert_eq(&profile.table(&launches, limits));
    }
}
