//! Joins encoded blocks with the shortest jumps, aligns inner loops and appends the constants.

use std::cmp::Reverse;

use cranelift_codegen::ir::condcodes::{CondCode, IntCC};
use smallvec::{SmallVec, smallvec};

use crate::machine::Exit;

const LOOP_ALIGNMENT: usize = 32;

/// A loop header of at most this many bytes is repeated at the bottom of its loop.
const MAX_REPEATED_HEADER: usize = 16;

/// The no-operations of one to eight bytes that Intel and AMD recommend.
const PADDING: [&[u8]; 8] = [
    &[0x90],
    &[0x66, 0x90],
    &[0x0f, 0x1f, 0x00],
    &[0x0f, 0x1f, 0x40, 0x00],
    &[0x0f, 0x1f, 0x44, 0x00, 0x00],
    &[0x66, 0x0f, 0x1f, 0x44, 0x00, 0x00],
    &[0x0f, 0x1f, 0x80, 0x00, 0x00, 0x00, 0x00],
    &[0x0f, 0x1f, 0x84, 0x00, 0x00, 0x00, 0x00, 0x00],
];

/// A four-byte displacement at `field` that must lead from `origin` to a constant.
pub struct Reference {
    pub constant: usize,
    pub field: usize,
    pub origin: usize,
}

/// A block's bytes, up to its jumps.
pub struct Chunk {
    pub bytes: Vec<u8>,
    pub references: Vec<Reference>,
    pub exit: Exit,
    pub cold: bool,
}

struct Jump {
    condition: Option<IntCC>,
    target: usize,
    near: bool,
    /// The offset of the next instruction.
    end: usize,
}

impl Jump {
    fn new(condition: Option<IntCC>, target: usize) -> Self {
        Self {
            condition,
            target,
            near: false,
            end: 0,
        }
    }

    fn encode(&self, distance: i32) -> SmallVec<[u8; 6]> {
        let code = self.condition.map(|condition| match condition {
            IntCC::UnsignedLessThan => 0x2,
            IntCC::UnsignedGreaterThanOrEqual => 0x3,
            IntCC::Equal => 0x4,
            IntCC::NotEqual => 0x5,
            IntCC::UnsignedLessThanOrEqual => 0x6,
            IntCC::UnsignedGreaterThan => 0x7,
            IntCC::SignedLessThan => 0xc,
            IntCC::SignedGreaterThanOrEqual => 0xd,
            IntCC::SignedLessThanOrEqual => 0xe,
            IntCC::SignedGreaterThan => 0xf,
        });
        let mut bytes: SmallVec<_> = match (code, self.near) {
            (None, false) => smallvec![0xeb],
            (None, true) => smallvec![0xe9],
            (Some(code), false) => smallvec![0x70 | code],
            (Some(code), true) => smallvec![0x0f, 0x80 | code],
        };
        bytes.extend_from_slice(&distance.to_le_bytes()[..if self.near { 4 } else { 1 }]);
        bytes
    }
}

/// A chunk that stays in the output.
struct Piece {
    chunk: usize,
    aligned: bool,
    jumps: SmallVec<[Jump; 2]>,
}

/// Returns the function's bytes and how many of them are instructions.
pub fn link(mut chunks: Vec<Chunk>, constants: &[SmallVec<[u8; 64]>]) -> (Vec<u8>, usize) {
    skip_empty_chunks(&mut chunks);
    rotate_loops(&mut chunks);
    let mut pieces = pieces(&chunks);
    let starts = relax(&chunks, &mut pieces);

    let mut bytes = Vec::new();
    for piece in &pieces {
        while bytes.len() < starts[piece.chunk] {
            let gap = starts[piece.chunk] - bytes.len();
            bytes.extend(PADDING[gap.min(PADDING.len()) - 1]);
        }
        bytes.extend(&chunks[piece.chunk].bytes);
        for jump in &piece.jumps {
            bytes.extend(jump.encode(starts[jump.target] as i32 - jump.end as i32));
        }
    }
    let text_size = bytes.len();

    let mut references: Vec<_> = (pieces.iter())
        .flat_map(|piece| {
            let start = starts[piece.chunk];
            chunks[piece.chunk]
                .references
                .iter()
                .map(move |reference| (start, reference))
        })
        .collect();
    // With the largest first, aligning each constant to its size leaves no gaps.
    references.sort_by_key(|(_, reference)| Reverse(constants[reference.constant].len()));
    let mut offsets = vec![None; constants.len()];
    for (start, reference) in references {
        let offset = *offsets[reference.constant].get_or_insert_with(|| {
            let constant = &constants[reference.constant];
            let offset = bytes.len().next_multiple_of(constant.len());
            bytes.resize(offset, 0);
            bytes.extend(constant);
            offset
        });
        let distance = (offset - start - reference.origin) as u32;
        bytes[start + reference.field..][..4].copy_from_slice(&distance.to_le_bytes());
    }
    (bytes, text_size)
}

/// Sends jumps past chunks that hold nothing but another jump.
fn skip_empty_chunks(chunks: &mut [Chunk]) {
    // Walking backward finds every forward target already resolved.
    let mut resolved: Vec<usize> = (0..chunks.len()).collect();
    for (index, chunk) in chunks.iter().enumerate().rev() {
        if let (Exit::Jump(target), []) = (chunk.exit, &chunk.bytes[..]) {
            resolved[index] = resolved[target];
        }
    }
    for chunk in chunks {
        chunk.exit = match chunk.exit {
            Exit::Jump(target) => Exit::Jump(resolved[target]),
            Exit::Branch(condition, targets) => {
                Exit::Branch(condition, targets.map(|target| resolved[target]))
            }
            Exit::Return => Exit::Return,
        };
    }
}

/// Replaces a jump back to a loop's test by the test, which saves a jump in every iteration.
fn rotate_loops(chunks: &mut [Chunk]) {
    for index in 0..chunks.len() {
        let (earlier, rest) = chunks.split_at_mut(index);
        if let Exit::Jump(target) = rest[0].exit
            && let Some(header) = earlier.get(target)
            && matches!(header.exit, Exit::Branch(..))
            && header.bytes.len() <= MAX_REPEATED_HEADER
            && header.references.is_empty()
        {
            rest[0].bytes.extend(&header.bytes);
            rest[0].exit = header.exit;
        }
    }
}

/// The reachable chunks, cold ones last, with the jumps that falling through does not replace.
fn pieces(chunks: &[Chunk]) -> Vec<Piece> {
    let mut reached = vec![false; chunks.len()];
    let mut pending = vec![0];
    while let Some(index) = pending.pop() {
        if !std::mem::replace(&mut reached[index], true) {
            pending.extend(chunks[index].exit.targets());
        }
    }
    let mut order: Vec<usize> = (0..chunks.len()).filter(|&index| reached[index]).collect();

    // A loop is innermost if no other loop has closed since its head.
    let mut aligned = vec![false; chunks.len()];
    let mut last_closed = None;
    for &index in order.iter().filter(|&&index| !chunks[index].cold) {
        for &head in chunks[index]
            .exit
            .targets()
            .iter()
            .filter(|&&head| head <= index)
        {
            aligned[head] |= last_closed < Some(head);
            last_closed = Some(index);
        }
    }

    order.sort_by_key(|&index| chunks[index].cold);
    let piece = |(position, &chunk): (usize, &usize)| {
        let next = order.get(position + 1).copied();
        let mut jumps: SmallVec<[Jump; 2]> = match chunks[chunk].exit {
            Exit::Return => smallvec![],
            Exit::Jump(target) => smallvec![Jump::new(None, target)],
            Exit::Branch(condition, [taken, otherwise])
                if Some(taken) == next || otherwise <= chunk && !chunks[taken].cold =>
            {
                smallvec![
                    Jump::new(Some(condition.complement()), otherwise),
                    Jump::new(None, taken)
                ]
            }
            Exit::Branch(condition, [taken, otherwise]) => {
                smallvec![
                    Jump::new(Some(condition), taken),
                    Jump::new(None, otherwise)
                ]
            }
        };
        if jumps.last().is_some_and(|jump| Some(jump.target) == next) {
            jumps.pop();
        }
        Piece {
            chunk,
            aligned: aligned[chunk],
            jumps,
        }
    };
    order.iter().enumerate().map(piece).collect()
}

/// Lengthens jumps until all reach, and returns where each chunk starts.
fn relax(chunks: &[Chunk], pieces: &mut [Piece]) -> Vec<usize> {
    let mut starts = vec![0; chunks.len()];
    let mut changed = true;
    while std::mem::take(&mut changed) {
        let mut offset = 0_usize;
        for piece in pieces.iter_mut() {
            if piece.aligned {
                offset = offset.next_multiple_of(LOOP_ALIGNMENT);
            }
            starts[piece.chunk] = offset;
            offset += chunks[piece.chunk].bytes.len();
            for jump in &mut piece.jumps {
                offset += jump.encode(0).len();
                jump.end = offset;
            }
        }
        for jump in pieces.iter_mut().flat_map(|piece| &mut piece.jumps) {
            if !jump.near && i8::try_from(starts[jump.target] as i64 - jump.end as i64).is_err() {
                jump.near = true;
                changed = true;
            }
        }
    }
    starts
}
