//! Calls compiled code through its C interface, with every buffer poisoned and against a guard page.

use std::ffi::c_void;
use std::io::{Read, Write};
use std::ptr::null_mut;

use memmap2::MmapMut;
use tensorlift_array::Array;
use tensorlift_loops::ALIGNMENT;
use tensorlift_runtime::abi::{Context, ParallelFor, Task};
use tensorlift_runtime::{Model, Pool};

use crate::dice::Dice;

/// A multiple of every system's page size.
const GUARD: usize = 64 << 10;

/// Generated code must make do with this.
const STACK: usize = 64 << 10;

/// How one series of calls is made. Results must not depend on it.
#[derive(Clone, Copy, Debug)]
struct Setting {
    guard_after: bool,
    poison: u8,
    workers: usize,
    /// If not, the caller runs all tasks, out of order and as changing workers.
    threads: bool,
}

const SETTINGS: [Setting; 3] = [
    Setting {
        guard_after: true,
        poison: 0xff,
        workers: 1,
        threads: false,
    },
    Setting {
        guard_after: false,
        poison: 0x7e,
        workers: 5,
        threads: false,
    },
    Setting {
        guard_after: true,
        poison: 0xc5,
        workers: 2,
        threads: true,
    },
];

/// Bytes that touch an inaccessible page.
struct Guarded {
    map: MmapMut,
    start: usize,
    length: usize,
}

impl Guarded {
    fn new(length: usize, alignment: usize, setting: Setting) -> Guarded {
        let span = length.next_multiple_of(GUARD);
        let mut map = MmapMut::map_anon(span + 2 * GUARD).unwrap();
        for guard in [0, GUARD + span] {
            // SAFETY: these pages belong to the map, and no slice of them is ever read.
            let status = unsafe {
                libc::mprotect(map.as_mut_ptr().add(guard).cast(), GUARD, libc::PROT_NONE)
            };
            assert_eq!(status, 0);
        }
        let start = GUARD
            + if setting.guard_after {
                span - length.next_multiple_of(alignment)
            } else {
                0
            };
        let mut guarded = Guarded { map, start, length };
        guarded.bytes().fill(setting.poison);
        guarded
    }

    fn read_only(bytes: &[u8], alignment: usize, setting: Setting) -> Guarded {
        let mut guarded = Guarded::new(bytes.len(), alignment, setting);
        guarded.bytes().copy_from_slice(bytes);
        let (pages, span) = (
            guarded.map[GUARD..].as_mut_ptr(),
            bytes.len().next_multiple_of(GUARD),
        );
        // SAFETY: these pages belong to the map, and are not written again.
        let status = unsafe { libc::mprotect(pages.cast(), span, libc::PROT_READ) };
        assert_eq!(status, 0);
        guarded
    }

    fn bytes(&mut self) -> &mut [u8] {
        &mut self.map[self.start..][..self.length]
    }

    fn pointer(&mut self) -> *mut c_void {
        self.bytes().as_mut_ptr().cast()
    }
}

struct Heap {
    setting: Setting,
    blocks: Vec<Guarded>,
}

impl Heap {
    fn take(&mut self, pointer: *mut c_void) -> Guarded {
        let position = self
            .blocks
            .iter_mut()
            .position(|block| block.pointer() == pointer);
        self.blocks
            .swap_remove(position.expect("the block is not allocated"))
    }
}

unsafe extern "C" fn allocate(heap: *mut c_void, bytes: usize) -> *mut c_void {
    // SAFETY: `call` passes its heap, and does not touch it while compiled code runs.
    let heap = unsafe { &mut *heap.cast::<Heap>() };
    heap.blocks
        .push_mut(Guarded::new(bytes, ALIGNMENT, heap.setting))
        .pointer()
}

unsafe extern "C" fn release(heap: *mut c_void, block: *mut c_void) {
    if !block.is_null() {
        // SAFETY: as in `allocate`.
        unsafe { &mut *heap.cast::<Heap>() }.take(block);
    }
}

unsafe extern "C" fn out_of_order(
    _: *mut c_void,
    task: Task,
    job: *const c_void,
    tasks: i64,
    workers: i64,
) {
    let mut dice = Dice(tasks as u64);
    let mut cuts: Vec<i64> = (0..=tasks)
        .filter(|&cut| cut == 0 || cut == tasks || dice.one_in(2))
        .collect();
    cuts.dedup();
    let mut ranges: Vec<&[i64]> = cuts.windows(2).collect();
    dice.shuffle(&mut ranges);
    for range in ranges {
        // SAFETY: each task runs once, alone, as a worker that exists.
        unsafe { task(job, range[0], range[1], dice.below(workers as usize) as i64) };
    }
}

/// Makes the calls under each setting in a child process, so that a crash is only a failure.
///
/// `weights` follow each call's inputs. Gives a record: for each call an `i64` status and, if that is 0,
/// each output's `i64` extents and its bytes.
pub fn run(model: &Model, calls: &[Vec<Array>], weights: &[Vec<u8>]) -> Result<Vec<u8>, String> {
    isolated(|| {
        let record = series(model, calls, weights, SETTINGS[0]);
        let differs = |setting: &&Setting| series(model, calls, weights, **setting) != record;
        match SETTINGS[1..].iter().find(differs) {
            Some(setting) => Err(format!("the results change with {setting:?}")),
            None => Ok(record),
        }
    })
}

fn isolated(work: impl FnOnce() -> Result<Vec<u8>, String> + Send) -> Result<Vec<u8>, String> {
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    // SAFETY: the child uses no lock but the allocator's, which survives a fork, and never returns.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: this only asks for a signal, which ends a call that hangs.
        unsafe { libc::alarm(60) };
        let outcome = std::thread::scope(|scope| {
            std::thread::Builder::new()
                .stack_size(STACK)
                .spawn_scoped(scope, work)
                .unwrap()
                .join()
        });
        let outcome = outcome.unwrap_or_else(|panic| Err(crate::subject::panic_message(panic)));
        let written = writer.write_all(outcome.as_deref().unwrap_or_else(|error| error.as_bytes()));
        // SAFETY: leaving at once runs none of the parent's destructors.
        unsafe { libc::_exit(i32::from(outcome.is_err() || written.is_err())) };
    }
    drop(writer);
    let (mut bytes, mut status) = (Vec::new(), 0);
    reader.read_to_end(&mut bytes).unwrap();
    // SAFETY: `status` is valid for writing.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    match status {
        0 => Ok(bytes),
        _ if libc::WIFSIGNALED(status) => Err(format!(
            "the call died of signal {}",
            libc::WTERMSIG(status)
        )),
        _ => Err(String::from_utf8_lossy(&bytes).into()),
    }
}

fn series(model: &Model, calls: &[Vec<Array>], weights: &[Vec<u8>], setting: Setting) -> Vec<u8> {
    let mut state = Guarded::new(model.description().state_bytes, ALIGNMENT, setting);
    // SAFETY: the state has the size that the model asks for.
    unsafe { (model.descriptor().init_state)(state.pointer()) };
    let (pool, mut record) = (Pool::new(setting.workers), Vec::new());
    for inputs in calls {
        let tensors = inputs
            .iter()
            .map(|input| (&input.bytes()[..], input.dtype().size()));
        let buffers = tensors.chain(weights.iter().map(|weight| (&weight[..], ALIGNMENT)));
        let buffers =
            buffers.map(|(bytes, alignment)| Guarded::read_only(bytes, alignment, setting));
        let shapes = inputs.iter().flat_map(|input| input.shape().to_vec());
        let extents: Vec<i64> = shapes
            .chain(weights.iter().map(Vec::len))
            .map(|extent| extent as i64)
            .collect();
        let before = state.bytes().to_vec();
        let outcome = call(
            model,
            buffers.collect(),
            &extents,
            &mut state,
            &pool,
            setting,
        );
        assert!(
            outcome.is_ok() || state.bytes() == before,
            "a failed call changed the state"
        );
        record.extend(i64::from(outcome.as_ref().err().copied().unwrap_or(0)).to_le_bytes());
        record.extend(outcome.unwrap_or_default());
    }
    record
}

/// Gives the outputs' part of the record, or a status.
fn call(
    model: &Model,
    mut inputs: Vec<Guarded>,
    input_extents: &[i64],
    state: &mut Guarded,
    pool: &Pool,
    setting: Setting,
) -> Result<Vec<u8>, i32> {
    // SAFETY: every model has an entry point.
    let entry = unsafe { &*model.descriptor().entries.items };
    let (ports, workers) = (
        &model.description().entries[0].outputs,
        setting.workers as i64,
    );
    let (mut extents, mut scratch_bytes) =
        (vec![0; ports.iter().map(|port| port.shape.len()).sum()], 0);
    let succeeded = |status| if status == 0 { Ok(()) } else { Err(status) };
    // SAFETY: both arrays have as many extents as the signature.
    succeeded(unsafe {
        (entry.query)(
            input_extents.as_ptr(),
            workers,
            &mut scratch_bytes,
            extents.as_mut_ptr(),
        )
    })?;
    let shapes = |mut extents: &[i64]| -> Vec<Vec<i64>> {
        ports
            .iter()
            .map(|port| extents.split_off(..port.shape.len()).unwrap().to_vec())
            .collect()
    };
    let mut outputs: Vec<Option<Guarded>> = (ports.iter().zip(shapes(&extents)))
        .map(|(port, shape)| {
            let (count, size) = (shape.iter().product::<i64>() as usize, port.dtype.size());
            (!port.allocated).then(|| Guarded::new(count * size, size, setting))
        })
        .collect();
    let mut pointers: Vec<_> = outputs
        .iter_mut()
        .map(|output| output.as_mut().map_or(null_mut(), Guarded::pointer))
        .collect();
    let inputs: Vec<_> = inputs
        .iter_mut()
        .map(|input| input.pointer().cast_const())
        .collect();
    let (mut scratch, blocks) = (Guarded::new(scratch_bytes, 1, setting), Vec::new());
    let mut heap = Heap { setting, blocks };
    let context = Context {
        scratch: scratch.pointer(),
        scratch_bytes,
        state: state.pointer(),
        workers,
        parallel_for: Some(if setting.threads {
            Pool::parallel_for as ParallelFor
        } else {
            out_of_order
        }),
        pool: std::ptr::from_ref(pool).cast_mut().cast(),
        allocate: Some(allocate),
        release: Some(release),
        allocator: (&raw mut heap).cast(),
        ..Context::default()
    };
    // SAFETY: the inputs have the signature's types, and all else has the size that the query gave.
    let status = unsafe {
        (entry.call)(
            &context,
            inputs.as_ptr(),
            input_extents.as_ptr(),
            pointers.as_mut_ptr(),
            extents.as_mut_ptr(),
        )
    };
    let mut record = Vec::new();
    for (index, shape) in shapes(&extents)
        .into_iter()
        .enumerate()
        .filter(|_| status == 0)
    {
        let length = shape.iter().product::<i64>() as usize * ports[index].dtype.size();
        let allocated = || (!pointers[index].is_null()).then(|| heap.take(pointers[index]));
        let mut output = outputs[index].take().or_else(allocated);
        record.extend(shape.iter().flat_map(|extent| extent.to_le_bytes()));
        record.extend(&output.as_mut().map(Guarded::bytes).unwrap_or_default()[..length]);
    }
    assert!(heap.blocks.is_empty(), "the call leaked memory");
    succeeded(status).map(|()| record)
}
