//! Every command of the runbook, in its order.

use testkit::Postgres;

use crate::support::{Site, has_fuse};

/// Stands in for what only root, or a second machine, could do.
const PRELUDE: &str = r#"
trap 'pg_ctl -D "$MNT/replica" stop -m immediate; pg_ctl -D "$MNT/upgraded" stop -m immediate' EXIT
pg_ctl() { command pg_ctl "$@" -l "$MNT/log" -o "-k $PGHOST -h '' -p $(port "$@")" || [[ $* == *immediate ]]; }
check_prices() { test "$(psql shop -Atc 'SELECT count(*) FROM orders WHERE price = id * 2')" = 900; }
initdb() { command initdb "$@" --wal-segsize=1; }
port() { [[ $2 == "$PGDATA" || $2 == *upgraded ]] && echo "$PGPORT" || echo 1; }
"#;

#[test]
fn the_runbook_works_from_set_up_to_a_major_upgrade() {
    let all = Postgres::with_stock_tools_since(15);
    let (Some(old), Some(new)) = (all.iter().rev().nth(1).or(all.last()), all.last()) else {
        return;
    };
    let site = Site::without_repository(old);
    let page = include_str!("../../docs/runbook.md");
    let mut script = PRELUDE.to_owned();
    for block in page.split("```").skip(1).step_by(2) {
        let (language, text) = block.split_once('\n').unwrap();
        if (text.contains("mount ") || text.contains("/srv/old")) && !has_fuse() {
            continue;
        }
        if text.contains("/srv/old") {
            script += "psql -c 'CREATE TABLE unarchived ()'; pg_ctl -D $PGDATA stop -m immediate
                       mkdir $MNT/old; mv $PGDATA/* $MNT/old; HOME=$MNT\n";
        }
        script += &match language {
            "sh" => text.to_owned(),
            "cron" => text
                .lines()
                .filter(|line| !line.starts_with('#'))
                .map(|line| line.splitn(6, ' ').last().unwrap().to_owned() + "\n")
                .collect(),
            "ini" => text
                .lines()
                .filter_map(|line| {
                    Some(line.strip_prefix("ExecStart=/usr/local/bin/")?.to_owned() + "\n")
                })
                .collect(),
            other => panic!("the test does not run {other:?}"),
        };
        script += match text {
            _ if text.contains("pbackup drill") => {
                "createdb shop; psql shop -c 'CREATE TABLE orders AS SELECT g AS id, g * 2 AS price FROM generate_series(1, 900) g'
                 pbackup take $PGDATA --repo $MNT/a/pg --parity 1; psql shop -c 'DROP TABLE orders'\n"
            }
            _ if text.contains("pbackup find") => {
                "FOUND=$(pbackup find --repo $MNT/a/pg --since 2h --table orders | sed -n 's/^  restore //p' | tail -1)\n"
            }
            _ if text.contains("orders.sql") => "check_prices; psql shop -c 'UPDATE orders SET price = 0'\n",
            _ if text.contains("prices.txt") => {
                "check_prices; psql -c \"INSERT INTO log (note) VALUES ('kept')\"; MOMENT=$(psql -Atc 'SELECT now()')
                 psql -c \"INSERT INTO log (note) VALUES ('mistake')\"\n"
            }
            _ if text.contains("pbackup mount") => {
                "until psql -c 'CREATE TABLE revived ()'; do sleep 0.1; done; psql -c 'TABLE unarchived'; check_prices
                 until grep 'is full' $PGDATA/pbackup-mount.log; do sleep 0.1; done\n"
            }
            _ if text.contains("umount") => "check_prices; MOMENT=$(psql -c \"DELETE FROM log WHERE note = 'mistake'\" -qAtc 'SELECT now()')
                 psql -c \"INSERT INTO log (note) VALUES ('mistake')\"\n",
            _ if text.contains("--target-time") => "until psql -c 'CREATE TABLE recovered ()'; do sleep 0.1; done\n",
            _ if text.contains("--standby") => {
                "test \"$(psql -p 1 -Atc 'SELECT string_agg(note, $$ $$) FROM log')\" = kept
                 pg_ctl -D $MNT/replica stop; rm -r $MNT/b/pg\n"
            }
            _ => "",
        };
    }
    script +=
        "test \"$(psql -Atc 'SELECT string_agg(note, $$ $$) FROM log')\" = kept && echo all done";

    let script = script
        .replace("20261223T020000Z-5f0c2a91c3d8 --target-xid 8812 --target-exclusive", "$FOUND")
        .replace("20261223T020000Z-5f0c2a91c3d8 --target-xid 9044 --target-exclusive", "$FOUND")
        .replace(
            "--table-and-children",
            if old.major() < 16 { "-t" } else { "--table-and-children" },
        )
        .replace("'2026-12-24 18:00+01'", "\"$MOMENT\"")
        .replace(
            "host=db1 user=replicator",
            &format!("host={} port={}", site.source.socket_dir().display(), site.source.port()),
        )
        .replace("/var/lib/postgresql/17/main", site.source.data_dir().to_str().unwrap())
        .replace("/usr/lib/postgresql/17/bin", old.bindir().to_str().unwrap())
        .replace("/usr/lib/postgresql/18/bin", new.bindir().to_str().unwrap());
    assert!(site.shell(&script).contains("all done"));
}
