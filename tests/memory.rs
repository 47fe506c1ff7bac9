//! Compiling, running and dropping models, over and over, leaves the process as it was.
//!
//! This is the only test in its process, since it measures the whole process.

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs::{read_dir, read_to_string};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tensorlift::builder::Builder;
use tensorlift::{Array, DType, Graph, Model, Options, Pool, Session};

/// Compile-run-drop cycles, unless `TENSORLIFT_MEMORY_CYCLES` gives another number.
const CYCLES: usize = 100;
const CALLS_PER_CYCLE: usize = 100;

/// What is measured, and by how much it may grow. Pages lag behind, as allocators keep some.
const MEASURES: [(&str, usize); 6] = [
    ("heap bytes", 32 << 10),
    ("resident bytes", 8 << 20),
    ("executable mappings", 0),
    ("mappings", 16),
    ("open files", 0),
    ("threads", 0),
];

/// Counts the bytes in use. The C library's own count includes freed blocks that it has cached.
struct Counting(AtomicUsize);

#[global_allocator]
static HEAP: Counting = Counting(AtomicUsize::new(0));

// SAFETY: it passes every request on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: `alloc` had the block from `System`.
        unsafe { System.dealloc(block, layout) }
    }
}

fn measure() -> [usize; MEASURES.len()] {
    // SAFETY: neither function has preconditions.
    let (_, page) = unsafe { (libc::malloc_trim(0), libc::sysconf(libc::_SC_PAGESIZE)) };
    let [pages, maps] =
        ["statm", "maps"].map(|file| read_to_string(format!("/proc/self/{file}")).unwrap());
    let resident: usize = pages.split(' ').nth(1).unwrap().parse().unwrap();
    let entries = |folder| read_dir(format!("/proc/self/{folder}")).unwrap().count();
    [
        HEAP.0.load(Relaxed),
        resident * page as usize,
        maps.matches(" r-xp ").count(),
        maps.lines().count(),
        entries("fd"),
        entries("task"),
    ]
}

/// Takes `count` steps in ten parts, and compares the second part with the last.
///
/// Each measure counts at its lowest, because the system lists a thread for a moment after it was joined.
fn assert_flat(what: &str, count: usize, mut step: impl FnMut(usize)) {
    let mut lowest = [[usize::MAX; MEASURES.len()]; 10];
    for index in 0..count {
        step(index);
        if index.is_multiple_of(count / 1000 + 1) {
            for (lowest, found) in lowest[index * 10 / count].iter_mut().zip(measure()) {
                *lowest = found.min(*lowest);
            }
        }
    }
    for (((name, allowed), early), late) in MEASURES.into_iter().zip(lowest[1]).zip(lowest[9]) {
        println!("{count} {what}: {name} went from {early} to {late}");
        assert!(late <= early + allowed, "{what} leak {name}");
    }
}

/// Has weights, a state, a check and an output whose size depends on data. No two versions are equal.
fn graph(version: usize) -> Graph {
    let g = Builder::new();
    let (x, row) = (
        g.input("x", DType::F32, ("n", 8)),
        g.input("row", DType::I32, ()),
    );
    let weights = Array::new(&[8, 24], vec![version as f32; 192]).unwrap();
    let calls = g.state("calls", 0);
    calls.assign(calls + 1);
    g.output(
        "y",
        x.matmul(g.constant(&weights)).gather(row, 0) + version as f32,
    );
    g.output("steps", g.range(0, row, 1));
    g.finish().unwrap()
}

/// Sizes vary, and one call in five fails.
fn call(session: &mut Session, version: usize, number: usize) {
    let (rows, fails) = (1 + number % 37, number % 5 == 4);
    let x = Array::new(&[rows, 8], vec![1.0_f32; rows * 8]).unwrap();
    let row = Array::scalar(rows as i32 - i32::from(!fails));
    let outputs = session.run(&[(&x).into(), (&row).into()]);
    let found = outputs.map(|outputs| (outputs[0].get::<f32>(&[5]).unwrap(), outputs[1].size()));
    assert_eq!(
        found.ok(),
        (!fails).then_some((9.0 * version as f32, rows - 1))
    );
}

fn cycle(number: usize) {
    let options = Options::default();
    let mut model = tensorlift::compile(graph(number), &options).unwrap();
    if number % 10 == 3 {
        // SAFETY: these bytes were compiled just now.
        model = unsafe { Model::from_bytes(&model.to_bytes().unwrap()) }.unwrap();
    }
    let mut session = model.session_with(Pool::new(2)).unwrap();
    (0..5).for_each(|index| call(&mut session, number, number + index));
    if number % 10 == 7 {
        // Large enough to start the pool's threads.
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/shapes/model.onnx");
        let model = tensorlift::compile(path, &options).unwrap();
        let images = Array::new(&[32, 1, 16, 16], vec![0.5_f32; 32 * 256]).unwrap();
        let mut session = model.session_with(Pool::new(2)).unwrap();
        assert_eq!(
            session.run(&[(&images).into()]).unwrap()[0].shape(),
            [32, 3]
        );
    }
}

#[test]
fn cycles_and_calls_leave_memory_flat() {
    let cycles =
        std::env::var("TENSORLIFT_MEMORY_CYCLES").map_or(CYCLES, |text| text.parse().unwrap());
    assert!(cycles >= CYCLES, "fewer cycles do not warm up");
    (0..CYCLES / 2).for_each(cycle);
    assert_flat("cycles", cycles, cycle);
    let model = tensorlift::compile(graph(1), &Options::default()).unwrap();
    let mut session = model.session_with(Pool::new(2)).unwrap();
    assert_flat("calls", cycles * CALLS_PER_CYCLE, |number| {
        call(&mut session, 1, number)
    });
}
