//! Keeping of each ancestor only the files that the newest backup takes something from.
//!
//! Every backup lists every file, so a chain that was kept whole would cost files times backups.
//! A backup is thinned once its parent is open, and only if it had all that its child needs. So a
//! file that is then looked for in it, and not found, is unchanged there.

use crate::{Area, Backup, Item};

/// The backups of a chain, as they are opened from the newest on.
pub struct Descent {
    pub backups: Vec<Backup>,
    /// For each item of the last backup, whether the newest needs it. Absent if all are kept.
    needed: Option<Vec<bool>>,
    /// The newest is never thinned, since it lists the tree.
    may_thin_last: bool,
}

impl Descent {
    pub fn from(newest: Backup) -> Self {
        let needed = newest.opener.thins_chains.then(|| vec![true; newest.items().len()]);
        Self { backups: vec![newest], needed, may_thin_last: false }
    }

    pub fn push(&mut self, parent: Backup) {
        if let Some((needed, child)) = self.needed.as_mut().zip(self.backups.last_mut()) {
            let (mut of_parent, mut has_all) = (vec![false; parent.items().len()], true);
            for (item, is_needed) in child.items().iter().zip(&mut *needed).filter(|it| *it.1) {
                let Some(path) = child.original_path(item) else { continue };
                let Some(older) = parent.version_of(&path) else {
                    has_all = false;
                    continue;
                };
                of_parent[parent.items().element_offset(older.item).expect("it is its own")] = true;
                *is_needed = !is_unchanged(item, older.listed_size());
            }
            if self.may_thin_last {
                // What is lost stays, so that it is still reported.
                let keeps = |(item, is_needed): (&Item, &bool)| {
                    *is_needed || !is_data_file(item) || child.require(item).is_err()
                };
                let kept = Vec::from_iter(child.items().iter().zip(&*needed).map(keeps));
                child.thin(&kept);
            }
            (*needed, self.may_thin_last) = (of_parent, has_all);
        }
        self.backups.push(parent);
    }

    pub fn oldest_first(mut self) -> Vec<Backup> {
        self.backups.reverse();
        self.backups
    }
}

/// Whether `item` has no blocks, and cuts none off a file of `older_size`.
fn is_unchanged(item: &Item, older_size: Option<u64>) -> bool {
    let size = item.entry.file().and_then(|info| info.restored_size);
    size == older_size && item.as_unchanged_file().is_some()
}

fn is_data_file(item: &Item) -> bool {
    item.entry.area == Area::Data && item.entry.file().is_some()
}
