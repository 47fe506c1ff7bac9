//! Makes C identifiers of users' names.

use rustc_hash::FxHashSet;
use tensorlift_runtime::EntryInfo;

/// A valid [`crate::Options::name`] that resembles `text`, which may be a file's stem.
pub fn symbol_prefix(text: &str) -> String {
    match words(text) {
        words if is_prefix(&words) => words,
        words if words.is_empty() => "model".into(),
        words => format!("model_{words}"),
    }
}

/// Whether C and C++ let a program's own names start so, and the header's common names do not.
pub fn is_prefix(name: &str) -> bool {
    let first_word = name.split('_').next().unwrap_or(name);
    name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        && !first_word.eq_ignore_ascii_case("tensorlift")
}

/// The runs of ASCII letters and digits in `text`, joined by underscores.
fn words(text: &str) -> String {
    let runs = text.split(|c: char| !c.is_ascii_alphanumeric());
    let runs: Vec<&str> = runs.filter(|run| !run.is_empty()).collect();
    runs.join("_")
}

/// Hands out identifiers that differ even when they are put in upper case.
#[derive(Default)]
pub struct Scope(FxHashSet<String>);

impl Scope {
    /// `prefix`, an underscore, and something like `text`.
    pub fn name(&mut self, prefix: &str, text: &str) -> String {
        let mut name = match words(text) {
            words if words.is_empty() => format!("{prefix}_unnamed"),
            words => format!("{prefix}_{words}"),
        };
        while !self.0.insert(name.to_ascii_uppercase()) {
            name = format!("{name}_{}", self.0.len());
        }
        name
    }
}

/// What each entry point's symbols start with. A sole entry point needs no name of its own.
pub fn entry_prefixes(model: &str, entries: &[EntryInfo]) -> Vec<String> {
    if entries.len() == 1 {
        return vec![model.into()];
    }
    let mut scope = Scope::default();
    let prefixes = entries.iter().map(|entry| scope.name(model, &entry.name));
    prefixes.collect()
}

pub fn query(entry_prefix: &str) -> String {
    format!("{entry_prefix}_query")
}

pub fn call(entry_prefix: &str) -> String {
    format!("{entry_prefix}_call")
}
