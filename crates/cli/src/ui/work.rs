//! What `take`, `combine` and `restore` say about their work, in words and in JSON.

use std::time::Instant;

use engine::{Bottleneck, BottleneckKind, Copied, CopyMethod, Rebuilt};
use serde_json::json;

use super::{Report, units};

impl Report {
    /// It lacks its headline.
    pub fn of_rebuilt(rebuilt: &Rebuilt, began: Instant) -> Self {
        let Rebuilt { inputs, files, bytes, written, .. } = rebuilt;
        let mut report = Self::default().answering_if(written.is_none());
        for (index, (path, format)) in inputs.iter().enumerate() {
            report.row(
                if index == 0 { "from" } else { "" },
                format!("{} ({format})", units::path(path)),
            );
        }
        report.origin(&rebuilt.origin);
        match &rebuilt.record {
            Some(record) => report.storage(record),
            None => report.row("size", units::size(*bytes, *files)),
        }
        report.extend(json!({
            "inputs": Vec::from_iter(inputs.iter().map(|(path, _)| units::absolute(path))),
            "dry_run": written.is_none(),
            "files": files,
            "bytes": bytes,
            "unverified_bytes": rebuilt.unverified_bytes,
        }));
        if let Some((copied, bottleneck)) = written {
            report.copied(copied);
            report.time(*bytes, began);
            report.bottleneck(bottleneck);
        }
        report
    }

    fn copied(&mut self, copied: &Copied) {
        if copied.method == CopyMethod::Copy && copied.shared_bytes > 0 {
            self.row(
                "shared",
                format!("{} of that with older backups", units::bytes(copied.shared_bytes)),
            );
        } else if copied.method != CopyMethod::Copy || copied.unchanged_bytes > 0 {
            let ways = [
                (copied.shared_bytes, "shared"),
                (copied.linked_bytes, "linked"),
                (copied.unchanged_bytes, "already in place"),
                (copied.kernel_bytes, "copied in the kernel"),
            ];
            let ways =
                ways.into_iter().filter(|it| it.0 > 0).chain([(copied.written_bytes, "written")]);
            let ways = ways.map(|(bytes, way)| format!("{} {way}", units::bytes(bytes)));
            self.row("copy", Vec::from_iter(ways).join(", "));
        }
        if let Some(why) = copied.why_not_shared {
            self.row("", format!("nothing was shared, because {why}"));
        }
        if copied.trusted_inputs {
            let text = "unchanged blocks were not read; `pbackup verify` on the output checks them";
            self.row("trusted", text);
        }
        self.extend(json!({"copy": {
            "method": copied.method.to_string(),
            "shared_bytes": copied.shared_bytes,
            "linked_bytes": copied.linked_bytes,
            "kernel_copied_bytes": copied.kernel_bytes,
            "unchanged_bytes": copied.unchanged_bytes,
            "written_bytes": copied.written_bytes,
            "why_not_shared": copied.why_not_shared,
            "trusted_inputs": copied.trusted_inputs,
        }}));
    }

    pub fn bottleneck(&mut self, bottleneck: &Bottleneck) {
        let Bottleneck { kind, share, jobs, slowest, advice, .. } = bottleneck;
        let what = match (kind, slowest.as_deref().map(units::path)) {
            (BottleneckKind::Start, _) => "getting ready".into(),
            (BottleneckKind::MaxRate, _) => "--max-rate".into(),
            (BottleneckKind::Source, Some(path)) => {
                format!("reading the source, of which the disk at {path} took longest")
            }
            (BottleneckKind::Source, None) => "reading the source".into(),
            (BottleneckKind::Cpu, _) => {
                format!("the CPU, with {}", units::count(*jobs as u64, "job"))
            }
            (_, Some(path)) if bottleneck.is_shared => {
                format!("all destinations, of which {path} is the slowest")
            }
            (_, path) => format!("the destination {}", path.unwrap_or_default()),
        };
        let hint = advice.as_ref().map(|advice| format!("; {advice}")).unwrap_or_default();
        self.row("limit", format!("{what} ({:.0} % of the time){hint}", share * 100.0));
        let (kind, path) = (kind.to_string(), slowest.as_ref().map(|path| path.to_string_lossy()));
        self.extend(
            json!({"bottleneck": {"kind": kind, "share": share, "path": path, "advice": advice}}),
        );
    }
}
