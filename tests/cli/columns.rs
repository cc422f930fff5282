//! The `columns` filter on what real servers write.

use std::fs;

use testkit::{Cluster, Postgres};

use crate::support::{Lab, Runner, file_of, fill, flip, touch};

/// Nulls, short and long texts, numerics, a dropped and an added column, dead rows, and B-trees.
fn fill_unevenly(cluster: &Cluster) {
    cluster.sql(
        "CREATE TABLE orders AS SELECT 'user' || g * 7919 % 5000 || '@example.org' customer,
             nullif(g % 7, 0)::smallint quantity, g::bigint id, md5(g::text) gone,
             round(g * 37 % 9000 / 100.0, 2) price, CASE WHEN g % 3 > 0 THEN g * 31 % 900 / 10.0::float8 END weight,
             timestamptz '2026-01-01' + g * interval '7 s' placed, (ARRAY['new', 'paid', 'shipped'])[1 + g % 3] state,
             CASE WHEN g % 500 = 0 THEN (SELECT string_agg(md5((g * h)::text), '') FROM generate_series(1, 200) h)
                 WHEN g % 20 = 0 THEN repeat('note ', g % 90) END note
         FROM generate_series(1, 60000) g;
         ALTER TABLE orders ADD PRIMARY KEY (id); CREATE INDEX by_customer ON orders (customer, quantity);
         CREATE INDEX by_state ON orders (state); CREATE INDEX ON orders USING hash (price);
         ALTER TABLE orders DROP gone, ADD paid date;
         UPDATE orders SET paid = placed WHERE id % 9 = 0; DELETE FROM orders WHERE id % 13 = 0;
         VACUUM orders; UPDATE orders SET weight = 1 WHERE id % 17 = 0",
    );
}

#[test]
fn tables_and_indexes_shrink_without_their_catalog() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    fill_unevenly(&source);
    let files =
        ["orders", "orders_pkey", "by_customer", "by_state"].map(|it| (it, file_of(&source, it)));
    source.stop();
    for (name, file) in files {
        fs::create_dir(lab.path(name)).unwrap();
        fs::copy(source.data_dir().join(file), lab.path(name).join("file")).unwrap();
        let [usual, filtered] = ["zstd:3", "zstd:1,columns"].map(|spec| {
            let taken = lab.json(&format!("take {name} -N -Z {spec} -o {name}-{}", spec.len()));
            taken["stored_bytes"].as_f64().unwrap()
        });
        assert!(filtered < usual * 0.65, "{name}: {filtered} of {usual}");
    }
}

#[test]
fn a_filtered_chain_of_a_running_a_remote_and_a_stopped_cluster_restores() {
    for postgres in Postgres::all() {
        let (lab, source) = (Lab::new(), Cluster::new(&postgres));
        fill(&source);
        fill_unevenly(&source);
        let server =
            format!("-h {} -p {} -U postgres", source.socket_dir().display(), source.port());
        lab.ok(&format!("take {server} -N -Z zstd:level=1,columns -o remote"));
        lab.assert_restores(&source, "remote");

        lab.take(&source, "-N -Z zstd:level=1,columns -o full -o more");
        touch(&source);
        source.sql("UPDATE orders SET price = price + 1 WHERE id % 5 = 0");
        assert_eq!(
            lab.take(&source, "-N -Z lz4:columns -i full -o next")["compression"],
            "lz4:columns"
        );
        source.stop();
        lab.take(&source, "-N -Z zstd:columns -o stopped");
        source.start();
        lab.assert_restores(&source, "next");
        lab.assert_restores(&source, "stopped");

        let volume = lab.fullest_volume("stopped");
        flip(&volume, volume.metadata().unwrap().len() / 2);
        lab.run("combine stopped -o spoiled").fails(volume.file_name().unwrap().to_str().unwrap());
    }
}

#[test]
fn only_a_backup_with_the_filter_has_format_version_2() {
    let lab = Lab::new();
    crate::support::sample_tree(&lab.path("source"));
    lab.ok("take source -N -Z zstd:columns -o new");
    lab.ok("combine new -N -F striped -Z zstd:pages -o old");
    for (name, version) in [("new", 2), ("old", 1)] {
        let record = fs::read_to_string(lab.path(name).join("pbackup.json")).unwrap();
        assert!(record.contains(&format!("\"format_version\": {version},")), "{record}");
    }
}
