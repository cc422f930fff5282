//! What a server is going to do on a directory that was restored or mounted.

use engine::{ArchiveUse, LeftOut, RestoredCluster, Role, TurnedOff};
use serde_json::json;

use super::Report;
use crate::args::RecoveryArgs;

impl Report {
    pub fn describe_cluster(&mut self, recovery: &RecoveryArgs, cluster: &RestoredCluster) {
        describe_recovery(recovery, cluster, self);
        cluster.archive.iter().for_each(|archive| describe_archive(archive, self));
        describe_left_out(&cluster.left_out, self);
        describe_role(recovery.role(), &cluster.turned_off, self);
    }
}

fn describe_left_out(databases: &[LeftOut], report: &mut Report) {
    if !databases.is_empty() {
        let (names, oids): (Vec<_>, Vec<_>) =
            databases.iter().map(|it| (format!("{:?}", it.name), it.oid.to_string())).unzip();
        report.row("left out", format!("{}. To remove them, run in psql:", names.join(", ")));
        // By their numbers, since replay may give their names to others.
        let drop = format!(
            "SELECT format('DROP DATABASE %I', datname) FROM pg_database WHERE oid IN ({}) \\gexec",
            oids.join(", ")
        );
        report.row_of("", vec![drop]);
    }
    report
        .extend(json!({"databases_left_out": Vec::from_iter(databases.iter().map(|it| &it.name))}));
}

fn describe_recovery(recovery: &RecoveryArgs, cluster: &RestoredCluster, report: &mut Report) {
    let (target, recovers) = (recovery.point.target().map(|it| it.to_string()), cluster.recovers);
    let typed = recovery.point.target_time.as_ref().filter(|time| !time.offset().is_zero());
    let typed = typed.map(|time| time.strftime(" (%Y-%m-%d %H:%M:%S%:z)").to_string());
    let text = match &target {
        Some(target) => {
            let to = if recovery.point.target_exclusive { "to just before" } else { "to" };
            format!("{to} {target}{}", typed.unwrap_or_default())
        }
        None if recovery.standby => "as a standby".into(),
        None if cluster.has_archive => "to the end of the archive".into(),
        None => "to the end of the backup".to_owned(),
    };
    match recovers {
        true => report.row("recovery", text + ", when the server is started"),
        false => report.row("recovery", "none: it starts as the stopped source would have"),
    }
    report.extend(
        json!({"recovery": {"recovers": recovers, "standby": recovery.standby, "target": target}}),
    );
}

fn describe_archive(archive: &ArchiveUse, report: &mut Report) {
    let ArchiveUse { timeline, earlier_timeline, files, .. } = archive;
    let text = match files {
        Some((first, last)) => format!("has {first} to {last} for timeline {timeline}"),
        None => format!("adds nothing to the backup, on timeline {timeline}"),
    };
    report.row("archive", text);
    if let Some(earlier) = earlier_timeline {
        let text = format!("{earlier}, where the target is. To go on to {timeline}, restore again");
        report.row("timeline", text);
    }
    let (first, last) = files.as_ref().map(|it| (it.0.as_str(), it.1.as_str())).unzip();
    report.extend(
        json!({"archive": {"timeline": timeline, "first_segment": first, "last_segment": last}}),
    );
}

/// Last, since a forgotten `--replace` leaves production without an archive.
fn describe_role(role: Role, turned_off: &[TurnedOff], report: &mut Report) {
    for (index, off) in turned_off.iter().enumerate() {
        let cells = [format!("{}; undo with", off.what), off.undo.clone()];
        report.row_of(if index == 0 { "now off" } else { "" }, cells.into());
    }
    report.say(match role {
        Role::Replacement => "This replaces its source. If that still exists elsewhere, keep it stopped.",
        Role::Standby => "This is a standby.",
        _ if turned_off.iter().any(|off| off.setting == "archive_mode") => {
            "This is a copy, and it does not archive its WAL. If it is to replace its source, restore with --replace."
        }
        _ => "This is a copy. If it is to replace its source, restore with --replace.",
    });
    let turned_off = turned_off
        .iter()
        .map(|off| json!({"what": off.what, "setting": off.setting, "undo": off.undo}));
    report.extend(json!({"role": role.to_string(), "turned_off": Vec::from_iter(turned_off)}));
}
