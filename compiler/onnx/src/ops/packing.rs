//! Packs small codes into words, and unpacks them.

use super::prelude::*;

pub const ROWS: &[Import] = &[
    Import::since(29, "Pack", pack),
    Import::since(29, "Unpack", unpack),
];

/// Numbers of `count` digits, the least significant first.
#[derive(Clone, Copy)]
struct Digits {
    radix: u64,
    count: usize,
}

impl Digits {
    fn bits(count: usize) -> Digits {
        Digits { radix: 2, count }
    }

    /// A group of codes, and the bits that it is stored in.
    fn of(node: &Node<'_>) -> Result<(Digits, Digits)> {
        let stated: [Option<usize>; 3] = [
            node.optional_attr("bits")?,
            node.optional_attr("radix")?,
            node.optional_attr("group_size")?,
        ];
        let (radix, count) = match stated {
            [Some(bits @ 1..=8), None, None] => (1 << bits, 1),
            [None, Some(radix @ 2..=256), Some(count @ 1..)] => (radix as u64, count),
            _ => {
                return Err(invalid!(
                    "either `bits`, from 1 to 8, or `radix`, from 2 to 256, and `group_size` must be given"
                ));
            }
        };
        let groups = (radix as i64)
            .checked_pow(count as u32)
            .ok_or_else(|| invalid!("a group must fit i64"))?;
        Ok((
            Digits { radix, count },
            Digits::bits((groups - 1).ilog2() as usize + 1),
        ))
    }

    fn places(self, builder: &Builder) -> Tensor<'_> {
        let places: Vec<u64> = (0..self.count as u32)
            .map(|place| self.radix.pow(place))
            .collect();
        builder.constant_as(places, DType::U64)
    }

    /// Replaces each number along the last axis by its digits, and keeps the first `length`.
    fn spell(self, numbers: Tensor<'_>, length: Dim) -> Tensor<'_> {
        let digits = (numbers.expand_dims(-1) / self.places(numbers.builder())) % self.radix;
        digits
            .merged(numbers.rank().saturating_sub(1)..numbers.rank() + 1)
            .narrow(-1, 0, length)
    }

    /// Replaces each run of digits along the last axis by its number. Missing digits are zero.
    fn join(self, digits: Tensor<'_>) -> Result<Tensor<'_>> {
        let (last, length) = (digits.axis(-1)?, digits.dim(-1));
        let whole = digits.pad_axis(last, 0, length.round_up(self.count) - length, 0);
        Ok(
            (whole.split_axis(last, None, Some(self.count))? * self.places(digits.builder()))
                .reduce_sum(-1),
        )
    }
}

fn word(dtype: DType) -> Result<Digits> {
    ensure!(
        matches!(dtype, DType::U8 | DType::U32),
        "words must be u8 or u32, found {dtype}"
    );
    Ok(Digits::bits(8 * dtype.size()))
}

fn pack<'g>(node: &Node<'g>) -> Result<Outputs<'g>> {
    let (axis, dtype, (group, stored)) = (
        node.attr_or("axis", -1)?,
        node.dtype_attr("output_type", DType::U8)?,
        Digits::of(node)?,
    );
    let groups = group.join(node.input(0)?.move_axis(axis, -1).cast(DType::U64))?;
    let bits = stored.spell(groups, groups.dim(-1) * stored.count);
    Ok(word(dtype)?
        .join(bits)?
        .cast(dtype)
        .move_axis(-1, axis)
        .into())
}

fn unpack<'g>(node: &Node<'g>) -> Result<Outputs<'g>> {
    let ([words, count], axis, (group, stored)) =
        (node.inputs()?, node.attr_or("axis", -1)?, Digits::of(node)?);
    let count = count.bind("count", 0, MAX_EXTENT);
    let bits = word(words.dtype())?.spell(
        words.move_axis(axis, -1).cast(DType::U64),
        count.ceil_div(group.count) * stored.count,
    );
    Ok(group
        .spell(stored.join(bits)?, count)
        .cast(DType::U8)
        .move_axis(-1, axis)
        .into())
}
