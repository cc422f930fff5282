//! Chains that do not fit, or are damaged, leave no output.

use std::fs::{self, File};

use testkit::{Cluster, Postgres};

use crate::support::{Lab, Runner, file_of, fill, flip, touch};

#[test]
fn a_list_that_is_no_chain_is_refused_with_the_backup_at_fault() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source, other) = (Lab::new(), Cluster::new(&postgres), Cluster::new(&postgres));
    fill(&source);
    lab.take(&source, "-o mon");
    lab.take(&source, "-o tue -i mon -F plain");
    lab.take(&source, "-o wed -i tue -F tar");
    lab.take(&source, "-o sun");
    lab.take(&other, "-o other");
    lab.take(&other, "-o other-tue -i other");
    lab.copy("tue", "tue-again");
    lab.copy("mon", "cut-off");
    fs::remove_file(lab.path("cut-off/pbackup.json")).unwrap();
    lab.copy("tue", "tue-cut-off");
    fs::remove_file(lab.path("tue-cut-off/backup_manifest")).unwrap();

    for (chain, message) in [
        ("tue mon", "\"tue\" comes before \"mon\""),
        ("mon wed tue", "\"wed\" comes before \"tue\""),
        ("mon wed", "\"wed\" builds on a backup that starts at"),
        ("tue wed", "\"tue\" is incremental"),
        ("mon tue tue-again", "\"tue-again\" is in the list twice"),
        ("mon sun", "\"sun\" is a full backup"),
        ("sun tue", "\"tue\" builds on"),
        ("mon other-tue", "\"other-tue\" is a backup of the PostgreSQL"),
        ("cut-off tue", "\"cut-off\" is incomplete"),
        ("mon tue-cut-off", "\"tue-cut-off\" is incomplete"),
    ] {
        lab.run(&format!("combine {chain} -o out")).fails(message);
        lab.run(&format!("combine {chain} -o out --dry-run")).fails(message);
        assert!(!lab.has("out"));
    }
    lab.run("combine mon tue -o tue/base/out").fails("lies inside");
    for (parent, message) in [
        ("other", "another cluster"),
        ("cut-off", "incomplete"),
        ("cut-off/backup_manifest", "incomplete"),
    ] {
        lab.run(&Lab::take_line(&source, &format!("-i {parent} -o out"))).fails(message);
    }

    lab.remove("tue-again");
    fs::create_dir(lab.path("far")).unwrap();
    fs::rename(lab.path("tue"), lab.path("far/away")).unwrap();
    lab.run("combine wed -o out").fails("\"wed\" is incremental, and its parent");
    lab.run("verify wed").fails("was not found");
    assert!(!lab.has("out"));
    lab.assert_restores(&source, "wed --search far");
}

#[test]
fn a_damaged_input_is_named_by_every_copy_method() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    fill(&source);
    lab.take(&source, "-F plain -N -o full");
    touch(&source);
    lab.take(&source, "-F plain -N -i full -o changes");
    let table = file_of(&source, "t");
    let (folder, name) = table.rsplit_once('/').unwrap();

    let (whole, changes) =
        (format!("full/{table}"), format!("changes/{folder}/INCREMENTAL.{name}"));
    for file in
        [whole, changes, "full/base/1/1259".into(), "changes/base/1/INCREMENTAL.1259".into()]
    {
        let (path, (backup, inside)) = (lab.path(&file), file.split_once('/').unwrap());
        let original = fs::read(&path).unwrap();
        let size = original.len() as u64;
        let cut = |bytes| File::options().write(true).open(&path).unwrap().set_len(bytes).unwrap();
        let damages: [&dyn Fn(); 7] = [
            &|| flip(&path, 0),
            &|| flip(&path, 4),
            &|| flip(&path, 8),
            &|| flip(&path, size - 1),
            &|| cut(size - 1),
            &|| cut(0),
            &|| fs::remove_file(&path).unwrap(),
        ];
        for (index, damage) in damages.iter().enumerate() {
            damage();
            let method = ["--copy", "--copy-file-range", "--link"][index % 3];
            let named = format!("{inside:?} in the backup {backup:?}");
            lab.run(&format!("combine full changes -N {method} -o out")).fails(&named);
            assert!(!lab.has("out"));
            fs::write(&path, &original).unwrap();
        }
    }
    lab.assert_restores(&source, "full changes");
}
