#![no_main]

use pbackup_fuzz::SPEC;

libfuzzer_sys::fuzz_target!(init: SPEC.plant_seeds(), |input: &[u8]| {
    (SPEC.check)(input);
});
