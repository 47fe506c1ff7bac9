//! Lends each calling thread a session.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use tensorlift::{Model, Pool, Session};

use crate::errors::{RunError, raise};

/// As many sessions as there have been calls at once or, for a model with states, just one.
pub struct Sessions {
    model: Model,
    pool: Pool,
    entry: String,
    /// Locked only by a thread that holds the GIL, so a fork never finds it locked.
    shelf: Mutex<Shelf>,
}

#[derive(Default)]
struct Shelf {
    idle: Vec<Session>,
    /// The process in which the only session is in use.
    borrower: Option<u32>,
}

impl Sessions {
    pub fn new(model: Model, pool: Pool, entry: String) -> Sessions {
        let shelf = Mutex::default();
        Sessions {
            model,
            pool,
            entry,
            shelf,
        }
    }

    fn shelf(&self, _: Python<'_>) -> MutexGuard<'_, Shelf> {
        self.shelf.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn with<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Session) -> PyResult<T>,
    ) -> PyResult<T> {
        let mut session = self.borrow(py)?;
        let result = work(&mut session);
        let mut shelf = self.shelf(py);
        shelf.idle.push(session);
        shelf.borrower = None;
        result
    }

    fn borrow(&self, py: Python<'_>) -> PyResult<Session> {
        loop {
            let mut shelf = self.shelf(py);
            match shelf.borrower {
                None => {
                    let session = shelf.idle.pop().map_or_else(|| self.start(), Ok)?;
                    shelf.borrower =
                        (self.model.description().state_bytes > 0).then(std::process::id);
                    return Ok(session);
                }
                Some(process) if process == std::process::id() => drop(shelf),
                Some(_) => {
                    let cause =
                        "the process was forked while a call was changing this model's states";
                    return Err(RunError::new_err(cause));
                }
            }
            // A condition variable would need the lock without the GIL.
            py.detach(|| std::thread::sleep(Duration::from_micros(50)));
            py.check_signals()?;
        }
    }

    fn start(&self) -> PyResult<Session> {
        let mut session = self.model.session_with(self.pool.clone()).map_err(raise)?;
        session.select(&self.entry).map_err(raise)?;
        Ok(session)
    }
}
