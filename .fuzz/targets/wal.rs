#![no_main]

use pbackup_fuzz::WAL;

libfuzzer_sys::fuzz_target!(init: WAL.plant_seeds(), |input: &[u8]| {
    (WAL.check)(input);
});
