#![no_main]

use pbackup_fuzz::RECORD;

libfuzzer_sys::fuzz_target!(init: RECORD.plant_seeds(), |input: &[u8]| {
    (RECORD.check)(input);
});
