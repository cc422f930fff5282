use postgres::BlockNumber;

use super::*;

fn incremental(truncation_blocks: u32, blocks: &[u32]) -> LayerShape {
    let blocks = blocks.iter().copied().map(BlockNumber).collect();
    LayerShape::Incremental(Header { truncation_blocks, blocks })
}

/// Applies the backups one by one, oldest first, to a list with the origin of each block.
fn model(layers: &[LayerShape]) -> Vec<Option<RunSource>> {
    let mut file = Vec::new();
    for (layer, shape) in layers.iter().enumerate().rev() {
        match shape {
            LayerShape::Whole(bytes) => {
                let source = |block| Some(RunSource { layer, offset: block * BLOCK });
                file = (0..bytes / BLOCK).map(source).collect();
            }
            LayerShape::Incremental(header) => {
                file.resize(header.truncation_blocks as usize, None);
                file.resize(header.length_blocks() as usize, None);
                for (index, block) in header.blocks.iter().enumerate() {
                    let offset = header.header_bytes() + index as u64 * BLOCK;
                    file[block.0 as usize] = Some(RunSource { layer, offset });
                }
            }
        }
    }
    file
}

#[test]
fn a_plan_equals_applying_the_backups_one_by_one() {
    for seed in 0..5000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut layers: Vec<_> = (0..random.usize(1..7))
            .map(|_| {
                let density = random.f32();
                let mut blocks: Vec<_> =
                    (0..random.u32(0..40)).filter(|_| random.f32() < density).collect();
                if random.u8(0..5) == 0 {
                    random.shuffle(&mut blocks);
                }
                incremental(random.u32(0..40), &blocks)
            })
            .collect();
        layers.push(LayerShape::Whole(random.u64(0..40) * BLOCK));
        let expected = model(&layers);
        let plan = Plan::new(&layers, expected.len() as u64 * BLOCK);

        let starts = (0..).step_by(BLOCK_BYTES).take(expected.len());
        let found = starts.flat_map(|start| plan.within(start..start + BLOCK));
        assert_eq!(found.map(|run| run.source).collect::<Vec<_>>(), expected, "seed {seed}");
        let covered: u64 = plan.runs.iter().map(Run::bytes).sum();
        assert_eq!(covered, expected.len() as u64 * BLOCK, "seed {seed}");
    }
}

#[test]
fn neighbours_share_a_run() {
    let plan =
        Plan::new(&[incremental(100, &[10, 11, 12]), LayerShape::Whole(100 * BLOCK)], 100 * BLOCK);
    let blocks: Vec<_> = plan.runs.iter().map(|run| run.bytes() / BLOCK).collect();
    assert_eq!(blocks, [10, 3, 87]);
    assert!(!plan.differs_from_stock);
}

#[test]
fn blocks_that_an_earlier_backup_cut_off_stay_gone() {
    let layers = [incremental(4, &[]), incremental(2, &[]), LayerShape::Whole(4 * BLOCK)];
    let plan = Plan::new(&layers, 4 * BLOCK);
    assert_eq!(plan.runs[1], Run { target: 2 * BLOCK..4 * BLOCK, source: None });
    assert!(plan.differs_from_stock);
}

#[test]
fn a_block_that_a_header_lists_twice_is_planned_once() {
    let plan = Plan::new(&[incremental(3, &[0, 1, 1]), LayerShape::Whole(3 * BLOCK)], 3 * BLOCK);
    let targets: Vec<_> = plan.runs.into_iter().map(|run| run.target).collect();
    assert_eq!(targets, [0..2 * BLOCK, 2 * BLOCK..3 * BLOCK]);
}
