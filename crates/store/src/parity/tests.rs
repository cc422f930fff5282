use postgres::manifest::Digest;

use super::*;

/// No generator of random numbers, which could change and take the vectors with it.
fn content(seed: usize, bytes: usize) -> Vec<u8> {
    let mut content = vec![0; bytes];
    blake3::Hasher::new().update(&[seed as u8]).finalize_xof().fill(&mut content);
    content
}

/// The data and then the parity, with the group that describes them.
fn encoded(lengths: &[usize], parity_count: usize) -> (Vec<Vec<u8>>, ParityGroup) {
    let data: Vec<_> = lengths.iter().enumerate().map(|(at, bytes)| content(at, *bytes)).collect();
    let mut parity = vec![vec![0xAA; width(lengths.iter().copied())]; parity_count];
    encode(
        &Vec::from_iter(data.iter().map(Vec::as_slice)),
        &mut Vec::from_iter(parity.iter_mut().map(Vec::as_mut_slice)),
    );
    let describe =
        |all: &[Vec<u8>]| all.iter().map(|it| Stretch::of(VolumeNumber(1), 0, it)).collect();
    let group = ParityGroup { data: describe(&data), parity: describe(&parity) };
    ([data, parity].concat(), group)
}

/// Backups on disk hold these bytes. If this fails, an update of the crate cannot read them.
#[test]
fn the_code_gives_its_fixed_vectors() {
    let shapes: [(&[usize], usize); 6] = [
        (&[4096, 4096, 4096], 1),
        (&[70_000, 1], 2),
        (&[200_001, 65_536, 131_073, 64, 4097], 3),
        (&[5000], 2),
        (&[4096, 100], 5),
        (&[4096; 56], 8),
    ];
    let found = shapes.map(|(lengths, parity_count)| {
        let parity = encoded(lengths, parity_count).0[lengths.len()..].concat();
        Digest::of(&parity).to_string()[..16].to_owned()
    });
    assert_eq!(
        found,
        [
            "4cf3a711866362a3",
            "c2e50801b7be0875",
            "fe90f29aa5df9f69",
            "eaab1af84e7292d0",
            "c80eb7cb1f05b543",
            "eba18986a84c5dc2"
        ]
    );
}

#[test]
fn columns_and_exclusive_or_give_what_the_crate_gives_for_whole_stretches() {
    for parity_count in 1..=3 {
        let lengths = [3 * COLUMN_BYTES + ALIGNMENT; 4];
        let (all, _) = encoded(&lengths, parity_count);
        assert!(all[4..] == reed_solomon_simd::encode(4, parity_count, &all[..4]).unwrap());
    }
}

#[test]
fn any_stretch_comes_back_from_any_others_that_are_enough() {
    for (lengths, parity_count) in
        [(&[9000, 1, 4096][..], 1), (&[70_001, 5, 66_000], 2), (&[77], 3), (&[5, 4097], 3)]
    {
        let (all, group) = encoded(lengths, parity_count);
        assert!(group.is_sound());
        for set in (0..1u32 << all.len()).filter(|set| set.count_ones() as usize == lengths.len()) {
            let (known, lost): (Vec<_>, Vec<_>) =
                all.iter().map(Vec::as_slice).enumerate().partition(|(at, _)| set >> at & 1 == 1);
            for (wanted, expected) in lost {
                let mut out = vec![0xAA; expected.len()];
                rebuild(&group, &known, wanted, &mut out);
                assert!(out == expected, "{lengths:?}: {wanted} from {set:b}");
            }
        }
    }
}
