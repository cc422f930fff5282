#![no_main]

use pbackup_fuzz::MANIFEST;

libfuzzer_sys::fuzz_target!(init: MANIFEST.plant_seeds(), |input: &[u8]| {
    (MANIFEST.check)(input);
});
