//! Keeping of each ancestor only the files that the newest backup takes something from.
//!
//! Every backup lists every file, so a chain that was kept whole would cost files times backups.
//! A backup is thinned once its parent is open, and only if it had all that its child needs. So a
//! file that is then looked for in it, and not found, is unchanged there.

use crate::{Area, Backup, Item};

/// The backups of a chain, as they are opened from the newest on.
pub struct Descent {
    pub backups: Vec<Backup>,
    /// Of the last backup. Absent if the chain stays whole.
    demand: Option<Demand>,
}

/// What the newest backup asks of one backup.
struct Demand {
    /// For each item, whether the way to some file's blocks leads through it.
    is_reached: Vec<bool>,
    /// Whether it is an ancestor, and lacks no file that is asked of it.
    allows_thinning: bool,
}

impl Descent {
    pub fn from(newest: Backup) -> Self {
        let all =
            || Demand { is_reached: vec![true; newest.items().len()], allows_thinning: false };
        Self { demand: newest.opener.thins_chains.then(all), backups: vec![newest] }
    }

    pub fn push(&mut self, parent: Backup) {
        if let Some((demand, child)) = self.demand.as_mut().zip(self.backups.last_mut()) {
            let (kept, of_parent) = demand.pass_on(child, &parent);
            if demand.allows_thinning {
                child.thin(&kept);
            }
            *demand = of_parent;
        }
        self.backups.push(parent);
    }

    pub fn oldest_first(mut self) -> Vec<Backup> {
        self.backups.reverse();
        self.backups
    }
}

impl Demand {
    /// Which items of `child` have to be kept, and what is asked of its `parent`.
    fn pass_on(&self, child: &Backup, parent: &Backup) -> (Vec<bool>, Self) {
        let mut next =
            Self { is_reached: vec![false; parent.items().len()], allows_thinning: true };
        let mut has_news = |item: &Item| {
            let Some(path) = child.original_path(item) else { return true };
            let Some(older) = parent.version_of(&path) else {
                next.allows_thinning = false;
                return true;
            };
            next.is_reached[parent.items().element_offset(older.item).expect("it is its own")] =
                true;
            !is_unchanged(item, older.listed_size())
        };
        // What is lost stays, so that it is still reported.
        let kept = child.items().iter().zip(&self.is_reached).map(|(item, is_reached)| {
            *is_reached && has_news(item) || !is_data_file(item) || child.require(item).is_err()
        });
        (kept.collect(), next)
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
