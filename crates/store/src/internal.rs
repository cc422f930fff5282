//! For pbackup's other crates. It is not a stable interface.

pub use crate::backup::wal::{parse_wal, unchecked_wal_bytes};
pub use crate::backup::{
    LoneFrame, not_requiring_wal, searching_by_name, stream_file, thinning_chains,
};
pub use crate::chain::CHAIN_LENGTH_MAX;
pub use crate::chain::ancestors::ancestry;
pub use crate::error::first_whole;
pub use crate::format::create_with;
pub use crate::format::striped::interrupted::InterruptedTake;
pub use crate::format::striped::options::{StripeOptions, USUAL_VOLUME_BYTES};
pub use crate::layout::{BEGIN, NAMES};
pub use crate::margin::Margin;
pub use crate::outputs::{cluster_outputs, create_durably, resolve};
pub use crate::parity::PARITY_DESTINATIONS_MAX;
pub use crate::record::{
    Link, Provenance, ResumeTerms, ServerStatus, WholeSegment, striped_record,
};
pub use crate::repair::{BackupRepair, RepairPlaces, Repairer, Replacement};
pub use crate::repository::archive::{
    copies, current_wal, histories, remove_wal, tidy_wal, unknown_wal, unusable_wal,
};
pub use crate::repository::binding::{adopt, close_to_plain_backups, require_fit};
pub use crate::repository::given_up::{GivenUp, WalHole};
pub use crate::repository::hold::Hold;
pub use crate::repository::last_commit::Commit;
pub use crate::repository::last_run::LastRun;
pub use crate::repository::locking::{LockConflict, try_lock};
pub use crate::repository::mend::{WalMending, is_encrypted_to, mend_wal};
pub use crate::repository::object_lock::{
    hidden_in_member, is_locked_in_part, left_unlocked, lock_on_backup, locks_on_wal,
    prolong_for_backup, record_in,
};
pub use crate::repository::origin::server_beside;
pub use crate::repository::pin::Pin;
pub use crate::repository::presence::{
    VolumeLosses, has_whole_catalog, hidden_record, lost_volumes,
};
pub use crate::repository::push::{StagedWal, publish_wal, push_beside, push_received, stage_wal};
pub use crate::repository::received::{
    LogId, LogWriter, ReceivedPrefix, ReceivedSegment, has_receiver, is_being_received,
    remove_logs, spread_logs,
};
pub use crate::repository::recovery::{RecoveringServer, RecoveryNote};
pub use crate::repository::soundness::{reopen, shun_given_up, sound_part, write_failures};
pub use crate::repository::stored_wal::{SMALL_SEGMENT_BYTES_MAX, stream_stored, stream_wal};
pub use crate::repository::unusable::{UnusableWal, WhyUnusable};
pub use crate::stream::{crc_of, hash_of};

/// The checksum of a file, which the catalog tells without a key.
pub fn crc(item: &crate::Item) -> Option<blockio::Crc> {
    item.expected_crc()
}
