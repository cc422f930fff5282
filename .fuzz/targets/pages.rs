#![no_main]

use pbackup_fuzz::PAGES;

libfuzzer_sys::fuzz_target!(init: PAGES.plant_seeds(), |input: &[u8]| {
    (PAGES.check)(input);
});
