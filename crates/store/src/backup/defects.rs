//! What is wrong with a backup, short of a file that cannot be restored.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::Error;

/// Something wrong with a backup that may still leave every file readable.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Defect(pub String);

/// Each with whether it is only trouble with reading.
#[derive(Default)]
pub struct Defects(Mutex<BTreeMap<Defect, bool>>);

impl Defects {
    pub fn add_damage(&self, what: String) {
        self.0.lock().insert(Defect(what), false);
    }

    pub fn add(&self, error: &Error) {
        self.0.lock().insert(Defect(error.to_string()), error.is_trouble());
    }

    pub fn all(&self) -> Vec<Defect> {
        self.0.lock().keys().cloned().collect()
    }

    pub fn troubles(&self) -> Vec<Defect> {
        let all = self.0.lock();
        all.iter().filter(|(_, is_trouble)| **is_trouble).map(|(it, _)| it.clone()).collect()
    }
}
