//! The `pages` filter on what real servers write.

use testkit::{Cluster, Postgres};

use crate::support::{Lab, Runner, Tree, fill, flip, sample_tree, touch};

#[test]
fn a_filtered_chain_is_smaller_and_restores_tables_and_indexes_of_every_kind() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    fill(&source);
    source.sql(
        "CREATE TABLE series AS SELECT g::bigint id, g % 50 sensor, g / 7.0::float8 reading, point(g, g % 9) place,
             jsonb_build_object('k', g % 100) tags FROM generate_series(1, 60000) g;
         CREATE INDEX ON series (id); CREATE INDEX ON series USING hash (sensor);
         CREATE INDEX ON series USING gin (tags); CREATE INDEX ON series USING brin (reading);
         CREATE INDEX ON series USING spgist (place);
         CREATE TABLE long AS SELECT string_agg(md5(g::text), ' ') FROM generate_series(1, 20000) g GROUP BY g % 40;
         DELETE FROM series WHERE id % 3 = 0; VACUUM series",
    );
    let stored = |flags| lab.take(&source, flags)["stored_bytes"].as_u64().unwrap();
    let plain = stored("-N -Z zstd:1 -X none -o plain");
    assert!(stored("-N -Z zstd:1,pages -X none -o filtered") < plain * 9 / 10);

    lab.take(&source, "-N -Z zstd:level=1,pages -o full -o more");
    assert!(lab.has("full/volume-0001.pbv") && lab.has("more/volume-0002.pbv"));
    touch(&source);
    assert_eq!(lab.take(&source, "-N -Z lz4:pages -i full -o next")["compression"], "lz4:pages");
    lab.ok("verify next");
    lab.ok("combine next -N -F striped -Z zstd:pages -o again");
    lab.assert_restores(&source, "again");
    let volume = lab.fullest_volume("again");
    flip(&volume, 100_000);
    lab.run("combine again -o spoiled").fails(volume.file_name().unwrap().to_str().unwrap());
}

#[test]
fn files_that_are_no_pages_pass_through_and_only_the_striped_format_takes_the_filter() {
    let lab = Lab::new();
    sample_tree(&lab.path("source"));
    lab.ok("take source -N -Z zstd:pages -o backup");
    lab.ok("combine backup -N -o restored");
    Tree::of(lab.path("restored")).assert_equals(&Tree::of(lab.path("source")), "the restore");
    lab.run("combine backup -F tar -Z zstd:pages -o tar").exits(2).says("-F striped");
}
