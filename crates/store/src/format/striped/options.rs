//! What only the striped format can be asked for.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crate::dropouts::DropListener;
use crate::record::ResumeTerms;

/// A killed take may lose its open volumes. Each volume costs a look whenever backups are listed.
pub const USUAL_VOLUME_BYTES: u64 = 4 << 30;

/// Beside the settings of every sink.
pub struct StripeOptions {
    /// How many lost destinations its parity makes up for.
    pub parity: usize,
    /// The most that a volume holds, unless one frame is larger.
    pub volume_bytes: u64,
    /// Present if it goes on from an interrupted take, and a later one may go on from it.
    pub resume: Option<ResumeTerms>,
    /// Hears of each destination that fails, and that parity makes up for.
    pub on_drop: DropListener,
    /// Raised if it fails for want of room, and so removes what earlier runs have written.
    pub has_discarded: Arc<AtomicBool>,
}

impl Default for StripeOptions {
    fn default() -> Self {
        let on_drop = Box::new(|_: &_, _: &dyn std::fmt::Display| ());
        Self {
            parity: 0,
            volume_bytes: USUAL_VOLUME_BYTES,
            resume: None,
            on_drop,
            has_discarded: Arc::default(),
        }
    }
}
