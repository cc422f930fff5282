#![no_main]

use pbackup_fuzz::SETTINGS;

libfuzzer_sys::fuzz_target!(init: SETTINGS.plant_seeds(), |input: &[u8]| {
    (SETTINGS.check)(input);
});
