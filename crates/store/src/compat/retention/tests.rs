//! The rules on random lives of a cluster.

use std::collections::BTreeSet;

use fastrand::Rng;
use postgres::Timeline;
use postgres::manifest::Digest;
use serde_json::json;

use super::*;
use crate::repository::Unfinished;

/// From `second` on, the cluster is on `history`, having replayed up to `lsn`.
struct HistoryStep {
    second: i64,
    history: History,
    lsn: u64,
}

fn time(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn backup(
    number: usize,
    parent: Option<usize>,
    at: &HistoryStep,
    damaged_pages: u64,
) -> ListedBackup {
    let (state, timeline) =
        (|number: usize| Digest::of(&number.to_le_bytes()), at.history.timeline());
    let (start, end) = (Lsn(at.lsn), Lsn(at.lsn + 1));
    let record = json!({
        "format_version": 1, "id": format!("b{number:03}"), "state_id": state(number), "format": "striped",
        "codec": "none", "compression": "", "copies": 1, "files": 0, "bytes": 0,
        "destinations": [{"path": "a", "bytes": 0, "bytes_per_second": 0, "filled_up": false}],
        "manifest_checksum": state(0), "manifest_sha256": state(0), "catalog_sha256": state(0),
        "origin": {
            "kind": "primary", "path": "", "label": "", "permissions": "owner", "alarms": [],
            "started": time(at.second), "finished": time(at.second + 1),
            "parent": parent.map(|parent| json!({"state_id": state(parent), "path": "", "changes": "hashes"})),
            "cluster": {
                "system_identifier": "1", "major": 18, "timeline": timeline, "start_lsn": start, "end_lsn": end,
                "wal_ranges": [postgres::manifest::WalRange { timeline, start, end }], "wal_included": true,
                "damaged_pages": damaged_pages, "control_sha256": state(0),
            },
        },
    });
    ListedBackup {
        record: serde_json::from_value(record).unwrap(),
        directories: vec!["a".into()],
        parent: None,
        problem: None,
        doubt: None,
    }
}

/// Backups of each kind, some damaged or lost, between promotions and recoveries to earlier points.
fn life(rng: &mut Rng) -> (Inventory, Vec<HistoryStep>) {
    let (mut backups, mut moments, mut text) = (Vec::new(), Vec::new(), String::new());
    let (mut timeline, mut lsn) = (1, 100);
    for step in 0..rng.i64(1..40) {
        lsn += 10;
        if rng.u8(..8) == 0 {
            lsn = if rng.bool() { lsn } else { rng.u64(100..lsn) };
            text += &format!("{timeline} {} reason\n", Lsn(lsn));
            (timeline, lsn) = (timeline + 1, lsn + 5);
        }
        let history = History::parse(Timeline(timeline), text.as_bytes()).unwrap();
        moments.push(HistoryStep { second: step * 10, history, lsn });
        if rng.bool() {
            let parent = (!backups.is_empty() && rng.bool()).then(|| rng.usize(..backups.len()));
            let mut listed =
                backup(backups.len(), parent, &moments[step as usize], u64::from(rng.u8(..8) == 0));
            listed.directories.truncate(usize::from(rng.u8(..12) > 0));
            backups.push(listed);
        }
    }
    rng.shuffle(&mut backups);
    (Inventory::new(backups, Vec::new()), moments)
}

#[test]
fn expiry_never_removes_what_a_kept_backup_or_a_promised_time_needs() {
    let mut removed = 0;
    for seed in 0..3000 {
        let mut rng = Rng::with_seed(seed);
        let (inventory, moments) = life(&mut rng);
        let (full, since) = (rng.usize(1..4), rng.usize(..moments.len()));
        let (full, since) =
            [(Some(full), None), (None, Some(since)), (Some(full), Some(since))][rng.usize(..3)];
        let promised = since.map_or(&[][..], |since| &moments[since..]);
        let histories = promised.iter().map(|moment| moment.history.clone()).collect();
        let rules = Rules {
            full,
            since: promised.first().map(|first| time(first.second)),
            histories,
            newest_history: moments.last().map(|last| last.history.clone()),
            named: Vec::new(),
        };
        let expiry = rules.apply(&inventory, |_| true).unwrap();
        removed += expiry.backups.len();

        // It may be killed after any step.
        let mut left: BTreeSet<_> = (0..inventory.backups.len()).collect();
        for index in &expiry.backups {
            left.remove(index);
            assert!(
                left.iter().all(|kept| inventory.chain(*kept).all(|needed| left.contains(&needed))),
                "seed {seed}"
            );
        }
        let has_wal = |index: &usize| {
            expiry.wal_before <= Some(inventory.backups[*index].cluster().unwrap().start_lsn)
        };
        assert!(
            left.iter().all(has_wal)
                && inventory.restorable().take(1).all(|newest| left.contains(&newest)),
            "seed {seed}"
        );
        let sound: Vec<_> =
            inventory.restorable().filter(|index| !inventory.has_damaged_pages(*index)).collect();
        let mut fulls = sound
            .iter()
            .filter(|index| inventory.backups[**index].is_full())
            .take(full.unwrap_or(0));
        assert!(fulls.all(|index| left.contains(index)), "seed {seed}");
        let is_current =
            |index: &usize| lies_on(&inventory.backups[*index], &moments.last().unwrap().history);
        let current: Vec<_> = inventory.restorable().filter(is_current).collect();
        assert!(
            current.is_empty() || current.iter().any(|index| left.contains(index)),
            "seed {seed}"
        );
        for moment in promised {
            let serves = |index: &&usize| {
                let listed = &inventory.backups[**index];
                listed.finished() <= time(moment.second) && lies_on(listed, &moment.history)
            };
            let could = sound.iter().any(|index| serves(&index));
            assert_eq!(
                sound.iter().filter(serves).any(|index| left.contains(index)),
                could,
                "seed {seed}"
            );
        }
    }
    assert!(removed > 3000, "only {removed} were removed");
}

#[test]
fn a_named_backup_goes_unless_it_is_needed_and_an_unreadable_one_stops_all() {
    let at = |second| HistoryStep { second, history: History::initial(), lsn: second as u64 };
    let backups = [None, Some(0), None]
        .into_iter()
        .enumerate()
        .map(|(number, parent)| backup(number, parent, &at(number as i64), 0));
    let mut inventory = Inventory::new(backups.collect(), Vec::new());
    let expire = |inventory: &Inventory, named: &[&str]| {
        let rules =
            Rules { named: named.iter().map(|id| id.to_string()).collect(), ..Rules::default() };
        rules
            .apply(inventory, |_| true)
            .map(|expiry| expiry.backups)
            .map_err(|error| error.to_string())
    };
    assert_eq!(expire(&inventory, &["b000", "b001"]), Ok(vec![1, 0]));
    assert!(expire(&inventory, &["b000"]).unwrap_err().contains("b001 builds on it"));
    assert!(expire(&inventory, &["latest"]).unwrap_err().contains("the newest"));
    let id = BackupId::generate();
    inventory.unfinished.push(Unfinished {
        id: id.clone(),
        directories: Vec::new(),
        doubt: Some("damage".into()),
    });
    assert!(expire(&inventory, &["b001"]).unwrap_err().contains("nothing was deleted"));
    assert_eq!(expire(&inventory, &["b001", id.as_str()]), Ok(vec![1]));
}

#[test]
fn a_newest_backup_that_lacks_a_destination_stays_until_it_is_named() {
    let at = |second| HistoryStep { second, history: History::initial(), lsn: second as u64 };
    let mut backups: Vec<_> =
        (0..3).map(|number| backup(number, None, &at(number as i64), 0)).collect();
    [0, 2].iter().for_each(|index| backups[*index].directories.clear());
    let inventory = Inventory::new(backups.clone(), Vec::new());
    let expire = |rules: Rules, inventory| rules.apply(inventory, |_| true).unwrap().backups;
    assert_eq!(expire(Rules { named: vec!["b002".into()], ..Rules::default() }, &inventory), [2]);

    // With nothing that can be restored, all stay: their mount may come back.
    backups[1].directories.clear();
    let inventory = Inventory::new(backups, Vec::new());
    assert_eq!(expire(Rules { since: Some(time(99)), ..Rules::default() }, &inventory), [0; 0]);
}
