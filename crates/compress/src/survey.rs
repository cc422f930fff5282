//! Telling from a few samples whether a codec's effort would be wasted.

const WINDOWS: usize = 64;
const WINDOW_BYTES: usize = 256;
/// Below this, the survey could cost more than it saves.
const INPUT_BYTES_MIN: usize = 8 * WINDOWS * WINDOW_BYTES;
/// Of 8. Compressed data in pages reaches about 7.9, and hexadecimal text 4.
const NOISE_BITS_MIN: f32 = 7.8;

#[derive(Debug, PartialEq, Eq)]
pub enum Nature {
    Zeros,
    Noise,
    Ordinary,
}

/// Only a guess, so nothing but speed and size may depend on it.
pub fn nature(input: &[u8]) -> Nature {
    if input.len() < INPUT_BYTES_MIN {
        return Nature::Ordinary;
    }
    // Each window lies at another place in its stretch, so that they do not all see page headers.
    let windows = input.chunks_exact(input.len() / WINDOWS).enumerate().map(|(index, stretch)| {
        &stretch[(index + 1) * 1237 % (stretch.len() - WINDOW_BYTES)..][..WINDOW_BYTES]
    });
    let counts = histogram(windows.flatten().copied());
    if counts[1..].iter().all(|count| *count == 0) {
        Nature::Zeros
    } else if entropy_bits(&counts) >= NOISE_BITS_MIN {
        Nature::Noise
    } else {
        Nature::Ordinary
    }
}

pub fn histogram(bytes: impl Iterator<Item = u8>) -> [u32; 256] {
    let mut counts = [0; 256];
    bytes.for_each(|byte| counts[usize::from(byte)] += 1);
    counts
}

/// What a byte costs on average, if only its frequency is known.
pub fn entropy_bits(counts: &[u32; 256]) -> f32 {
    let total = counts.iter().sum::<u32>() as f32;
    let shares = counts.iter().filter(|count| **count > 0).map(|count| *count as f32 / total);
    shares.map(|share| -share * share.log2()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_zeros_and_noise_from_pages_that_are_nearly_empty() {
        let mut bytes = vec![0; 4 << 20];
        bytes[..512].fill(b'h');
        assert_eq!(nature(&bytes), Nature::Zeros);
        bytes.chunks_mut(8192).for_each(|page| page[7800..].fill(1));
        assert_eq!(nature(&bytes), Nature::Ordinary);
        fastrand::Rng::with_seed(1).fill(&mut bytes[512..]);
        assert_eq!(nature(&bytes), Nature::Noise);
        assert_eq!(nature(&bytes[..1000]), Nature::Ordinary);
    }
}
