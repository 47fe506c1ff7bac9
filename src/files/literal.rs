//! Tensors typed on a command line: `16000`, `true`, `-inf`, `[[1, 2], [3, 4]]`.

use tensorlift_array::{Array, DType};

/// Whether `text` is a literal rather than the name of a file.
pub fn is_literal(text: &str) -> bool {
    text.starts_with('[') || element(text, DType::F64).is_ok() || element(text, DType::Bool).is_ok()
}

/// Reads a scalar or nested lists. Floats are rounded to `dtype`; integers must fit it.
pub fn parse(text: &str, dtype: DType) -> Result<Array, String> {
    let malformed = || format!("`{text}` is not a number or evenly nested lists of numbers");
    let rank = text.chars().take_while(|&c| c == '[' || c == ' ');
    let rank = rank.filter(|&c| c == '[').count();
    let mut shape = vec![None; rank];
    // How many items each open list has so far.
    let mut open: Vec<usize> = Vec::new();
    let mut bits = Vec::new();
    let mut pieces = text.split_inclusive(['[', ']', ',']).peekable();
    while let Some(piece) = pieces.next() {
        let word = piece.trim_end_matches(['[', ']', ',']).trim();
        if !word.is_empty() {
            if open.len() != rank {
                return Err(malformed());
            }
            bits.push(element(word, dtype)?);
            open.last_mut().into_iter().for_each(|count| *count += 1);
        }
        if piece.ends_with('[') {
            open.last_mut().into_iter().for_each(|count| *count += 1);
            open.push(0);
        } else if piece.ends_with(']') {
            let count = open.pop().ok_or_else(malformed)?;
            let extent = shape.get_mut(open.len()).ok_or_else(malformed)?;
            let trailing = open.is_empty() && pieces.peek().is_some();
            if *extent.get_or_insert(count) != count || trailing {
                return Err(malformed());
            }
        }
    }
    let shape: Option<Vec<usize>> = shape.into_iter().collect();
    Array::from_bits(dtype, &shape.ok_or_else(malformed)?, bits).map_err(|_| malformed())
}

fn element(word: &str, dtype: DType) -> Result<u64, String> {
    let bits = match (word, dtype.integer_range()) {
        ("true" | "True", _) if dtype == DType::Bool => Some(1),
        ("false" | "False", _) if dtype == DType::Bool => Some(0),
        (_, Some((min, max))) => (word.parse::<i128>().ok())
            .filter(|value| (min..=max).contains(value))
            .map(|value| value as u64),
        (_, None) => word.parse().ok().map(|value| dtype.encode(value)),
    };
    bits.ok_or_else(|| format!("`{word}` is not a value of type {dtype}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scalars_and_lists_take_the_wanted_type() {
        let large = Array::scalar(9_007_199_254_740_993_i64);
        assert_eq!(parse("9007199254740993", DType::I64), Ok(large));
        assert_eq!(parse("True", DType::Bool), Ok(Array::scalar(true)));
        assert_eq!(parse("-inf", DType::F32), Ok(Array::scalar(-f32::INFINITY)));
        let matrix = Array::new(&[2, 3], vec![1_i8, 2, 3, -4, 5, 6]).unwrap();
        assert_eq!(parse("[ [1, 2,3], [-4,5, 6] ]", DType::I8), Ok(matrix));
        let empty = Array::new::<f32>(&[2, 0], vec![]).unwrap();
        assert_eq!(parse("[[],[]]", DType::F32), Ok(empty));
    }

    #[test]
    fn values_that_do_not_fit_are_refused() {
        for (text, dtype) in [("256", DType::U8), ("1.5", DType::I64), ("2", DType::Bool)] {
            let message = format!("`{text}` is not a value of type {dtype}");
            assert_eq!(parse(text, dtype), Err(message));
        }
    }

    #[test]
    fn uneven_lists_are_refused() {
        for text in [
            "[[1],[2,3]]",
            "[1,[2]]",
            "[[1],2]",
            "[1",
            "[1]]",
            "[][]",
            "1,2",
            "",
        ] {
            let message = parse(text, DType::I32).unwrap_err();
            assert!(message.contains("evenly nested"), "{text}: {message}");
        }
    }
}
