#![no_main]

use pbackup_fuzz::LABEL;

libfuzzer_sys::fuzz_target!(init: LABEL.plant_seeds(), |input: &[u8]| {
    (LABEL.check)(input);
});
