//! Mutates text by whole words, so that much of it still parses.

use fastrand::Rng;

use crate::number;

/// `None` if the bytes are not text, or hold nothing to change.
pub fn mutate(bytes: &[u8], random: &mut Rng) -> Option<Vec<u8>> {
    let text = str::from_utf8(bytes).ok()?;
    let is_letter = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
    let words: Vec<&str> = (text.split(|letter| !is_letter(letter)))
        .filter(|word| !word.is_empty())
        .collect();
    let (old, other) = (*random.choice(&words)?, *random.choice(&words)?);
    let new = match random.u8(..8) {
        0 | 1 => other.to_owned(),
        2 => format!("{old} {} {other}", random.choice(['+', '-', '*'])?),
        3 => {
            let function = random.choice(["div", "min", "max", "broadcast"])?;
            format!("{function}({old}, {other})")
        }
        4 => "n".to_owned(),
        _ => number(random).to_string(),
    };
    // An extent that changes everywhere keeps the types consistent.
    let everywhere = random.bool();
    let (mut mutant, mut done) = (String::new(), 0);
    for word in words {
        if std::ptr::eq(word, old) || (everywhere && word == old) {
            let start = word.as_ptr().addr() - text.as_ptr().addr();
            mutant.extend([&text[done..start], &new]);
            done = start + word.len();
        }
    }
    Some((mutant + &text[done..]).into_bytes())
}
