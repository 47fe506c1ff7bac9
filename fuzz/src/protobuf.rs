//! Mutates one field of a protocol buffer, and keeps the lengths around it right.

use fastrand::Rng;
use libfuzzer_sys::fuzzer_mutate;
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

use crate::number;

#[derive(Clone)]
struct Field {
    tag: u32,
    wire_type: WireType,
    /// Without the key and the length.
    contents: Vec<u8>,
}

/// `None` if the bytes are not a message with at least one field.
pub fn mutate(message: &[u8], random: &mut Rng) -> Option<Vec<u8>> {
    let mut fields = split(message)?;
    let position = choose(&fields, random)?;
    match random.u8(..32) {
        0 => drop(fields.remove(position)),
        1 => fields.insert(random.usize(..fields.len()), fields[position].clone()),
        2 => fields[position].tag = random.u32(1..26),
        3 => {
            let donor = fields[random.usize(..fields.len())].clone();
            let tag = fields[position].tag;
            fields[position] = Field { tag, ..donor };
        }
        _ => fields[position].mutate(random),
    }
    Some(join(&fields))
}

/// Favours long fields, since they hold more of the others.
fn choose(fields: &[Field], random: &mut Rng) -> Option<usize> {
    let weight = |field: &Field| (field.contents.len() + 4).min(200);
    let mut rest = random.choice(0..fields.iter().map(weight).sum())?;
    fields.iter().position(|field| {
        let found = rest < weight(field);
        rest = rest.saturating_sub(weight(field));
        found
    })
}

impl Field {
    fn mutate(&mut self, random: &mut Rng) {
        let contents = &mut self.contents;
        let length = contents.len();
        if self.wire_type == WireType::Varint {
            contents.clear();
            encode_varint(number(random) as u64, contents);
        } else if self.wire_type == WireType::ThirtyTwoBit {
            let quotient = number(random) as f32 / random.u8(..4) as f32;
            *contents = quotient.to_le_bytes().into();
        } else if let Some(mutant) = mutate(contents, random) {
            *contents = mutant;
        } else if length > 0 && length.is_multiple_of(8) && random.bool() {
            // Raw data, as of a shape.
            let start = 8 * random.usize(..length / 8);
            contents[start..start + 8].copy_from_slice(&number(random).to_le_bytes());
        } else {
            contents.resize(length + 32, 0);
            let mutated = fuzzer_mutate(contents, length, length + 32);
            contents.truncate(mutated);
        }
    }
}

fn split(mut rest: &[u8]) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    while !rest.is_empty() {
        let (tag, wire_type) = decode_key(&mut rest).ok()?;
        let length = match wire_type {
            WireType::Varint => 1 + rest.iter().position(|&byte| byte < 0x80)?,
            WireType::ThirtyTwoBit => 4,
            WireType::LengthDelimited => decode_varint(&mut rest).ok()? as usize,
            // ONNX has next to none of the others, so these bytes are a name or data.
            _ => return None,
        };
        let contents = rest.split_off(..length)?.to_vec();
        fields.push(Field {
            tag,
            wire_type,
            contents,
        });
    }
    Some(fields)
}

fn join(fields: &[Field]) -> Vec<u8> {
    let mut message = Vec::new();
    for field in fields {
        encode_key(field.tag, field.wire_type, &mut message);
        if field.wire_type == WireType::LengthDelimited {
            encode_varint(field.contents.len() as u64, &mut message);
        }
        message.extend(&field.contents);
    }
    message
}
