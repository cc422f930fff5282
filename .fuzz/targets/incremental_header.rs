#![no_main]

use pbackup_fuzz::INCREMENTAL;

libfuzzer_sys::fuzz_target!(init: INCREMENTAL.plant_seeds(), |input: &[u8]| {
    (INCREMENTAL.check)(input);
});
