#![no_main]

use pbackup_fuzz::CONTROL;

libfuzzer_sys::fuzz_target!(init: CONTROL.plant_seeds(), |input: &[u8]| {
    (CONTROL.check)(input);
});
