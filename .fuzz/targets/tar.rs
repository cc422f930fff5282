#![no_main]

use pbackup_fuzz::TAR;

libfuzzer_sys::fuzz_target!(init: TAR.plant_seeds(), |input: &[u8]| {
    (TAR.check)(input);
});
