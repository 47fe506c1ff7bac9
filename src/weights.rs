//! A session's variables in safetensors files.

use std::collections::BTreeMap;
use std::path::Path;

use tensorlift_builder::{read_safetensors, write_safetensors};

use crate::{Array, Error, Result, Session};

/// Writes all of a session's variables, under their names, as a safetensors file.
pub fn save_weights(session: &Session, path: impl AsRef<Path>) -> Result<()> {
    write_safetensors(path, &states(session)?).map_err(Error::Weights)
}

/// Gives each array of a safetensors file to the session's variable of that name. Other variables
/// keep their values. If any array has no variable of its type, nothing changes.
pub fn load_weights(session: &mut Session, path: impl AsRef<Path>) -> Result<()> {
    set_states(session, &read_safetensors(path).map_err(Error::Weights)?)
}

pub(crate) fn states(session: &Session) -> Result<BTreeMap<String, Array>> {
    let names = session
        .model()
        .description()
        .states
        .iter()
        .map(|state| &state.tensor.name);
    names
        .map(|name| Ok((name.clone(), session.state(name)?)))
        .collect()
}

/// Sets all of these states, or none.
pub(crate) fn set_states(session: &mut Session, arrays: &BTreeMap<String, Array>) -> Result<()> {
    let before = session.snapshot().to_vec();
    let written = arrays
        .iter()
        .try_for_each(|(name, array)| session.set_state(name, array));
    Ok(written.or_else(|error| session.restore(&before).and(Err(error)))?)
}
