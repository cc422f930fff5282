#![no_main]

use pbackup_fuzz::COLUMNS;

libfuzzer_sys::fuzz_target!(init: COLUMNS.plant_seeds(), |input: &[u8]| {
    (COLUMNS.check)(input);
});
