#![no_main]

use pbackup_fuzz::SUMMARY;

libfuzzer_sys::fuzz_target!(init: SUMMARY.plant_seeds(), |input: &[u8]| {
    (SUMMARY.check)(input);
});
