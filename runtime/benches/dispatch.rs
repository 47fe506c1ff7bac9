//! Prints what the pool costs and gains, for kernels of several lengths.

use std::ffi::c_void;
use std::hint::black_box;
use std::time::Instant;

use tensorlift_runtime::Pool;

const TASKS: i64 = 64;

/// Each task is a chain of dependent multiplications, as long as the job's address says.
extern "C" fn task(job: *const c_void, begin: i64, end: i64, _worker: i64) {
    let steps = (end - begin) as usize * job.addr();
    black_box((0..steps).fold(black_box(1.0_f64), |x, _| x * 1.000_000_1));
}

fn median_microseconds(pool: &Pool, steps: usize) -> f64 {
    let time = |_| {
        let (job, workers) = (std::ptr::without_provenance(steps), pool.threads() as i64);
        let (pool, start) = (std::ptr::from_ref(pool).cast_mut().cast(), Instant::now());
        // SAFETY: the pool is borrowed, and the task touches no memory.
        unsafe { Pool::parallel_for(pool, task, job, TASKS, workers) };
        start.elapsed().as_secs_f64() * 1e6
    };
    let mut times: Vec<f64> = (0..1001).map(time).collect();
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

fn main() {
    let (one, all) = (Pool::new(1), Pool::new(0));
    println!("| 1 thread, us | {} threads, us | gain |", all.threads());
    println!("| ---: | ---: | ---: |");
    for steps in [0, 100, 200, 400, 2000, 10_000] {
        let [alone, together] = [&one, &all].map(|pool| median_microseconds(pool, steps));
        println!("| {alone:.2} | {together:.2} | {:.2}x |", alone / together);
    }
}
