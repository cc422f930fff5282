#![no_main]

use pbackup_fuzz::CATALOG;

libfuzzer_sys::fuzz_target!(init: CATALOG.plant_seeds(), |input: &[u8]| {
    (CATALOG.check)(input);
});
