//! Turning lanes of 16 bytes into 16 planes, and back.

/// Sixteen neighbouring bytes of one head.
pub type HeadLane = [u8; LANE_BYTES];
/// One byte each of the heads of a tile.
pub type Strip = [u8; TILE_ITEMS];

pub const LANE_BYTES: usize = 16;
/// The items that are transposed at once.
pub const TILE_ITEMS: usize = 32;

type Tile = [HeadLane; TILE_ITEMS];

/// Sends byte `k` of tile `t` to `planes[k * stride + t]`.
#[allow(unsafe_code)]
pub fn scatter(tiles: &[Tile], planes: &mut [Strip], stride: usize) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the function needs only AVX2, which was just detected.
        return unsafe { avx2::scatter(tiles, planes, stride) };
    }
    portable::scatter(tiles, planes, stride);
}

/// Undoes [`scatter`].
#[allow(unsafe_code)]
pub fn gather(planes: &[Strip], stride: usize, tiles: &mut [Tile]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the function needs only AVX2, which was just detected.
        return unsafe { avx2::gather(planes, stride, tiles) };
    }
    portable::gather(planes, stride, tiles);
}

mod portable {
    use std::array::from_fn;

    use super::{LANE_BYTES, Strip, Tile};

    pub fn scatter(tiles: &[Tile], planes: &mut [Strip], stride: usize) {
        for (at, tile) in tiles.iter().enumerate() {
            for byte in 0..LANE_BYTES {
                planes[byte * stride + at] = from_fn(|item| tile[item][byte]);
            }
        }
    }

    pub fn gather(planes: &[Strip], stride: usize, tiles: &mut [Tile]) {
        for (at, tile) in tiles.iter_mut().enumerate() {
            let strips: [Strip; LANE_BYTES] = from_fn(|byte| planes[byte * stride + at]);
            *tile = from_fn(|item| from_fn(|byte| strips[byte][item]));
        }
    }
}

/// Each half of a register holds a square of 16 by 16 bytes: items 0 to 15, and 16 to 31.
#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::{
        __m256i, _mm256_castsi256_si128, _mm256_extracti128_si256, _mm256_set_m128i,
        _mm256_setzero_si256, _mm256_unpackhi_epi8, _mm256_unpacklo_epi8,
    };

    use bytemuck::cast;

    use super::{LANE_BYTES, Strip, Tile};

    type Squares = [__m256i; LANE_BYTES];

    #[target_feature(enable = "avx2")]
    pub fn scatter(tiles: &[Tile], planes: &mut [Strip], stride: usize) {
        for (at, tile) in tiles.iter().enumerate() {
            let mut rows = [_mm256_setzero_si256(); LANE_BYTES];
            for (item, row) in rows.iter_mut().enumerate() {
                *row = _mm256_set_m128i(cast(tile[item + LANE_BYTES]), cast(tile[item]));
            }
            for (byte, strip) in transposed(rows).into_iter().enumerate() {
                planes[byte * stride + at] = cast(strip);
            }
        }
    }

    #[target_feature(enable = "avx2")]
    pub fn gather(planes: &[Strip], stride: usize, tiles: &mut [Tile]) {
        for (at, tile) in tiles.iter_mut().enumerate() {
            let mut strips = [_mm256_setzero_si256(); LANE_BYTES];
            for (byte, strip) in strips.iter_mut().enumerate() {
                *strip = cast(planes[byte * stride + at]);
            }
            for (item, row) in transposed(strips).into_iter().enumerate() {
                tile[item] = cast(_mm256_castsi256_si128(row));
                tile[item + LANE_BYTES] = cast(_mm256_extracti128_si256::<1>(row));
            }
        }
    }

    /// A round rotates the eight bits of row and column by one, so four rounds swap the two.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn transposed(rows: Squares) -> Squares {
        interleaved(interleaved(interleaved(interleaved(rows))))
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn interleaved(rows: Squares) -> Squares {
        let mut result = rows;
        for row in 0..LANE_BYTES / 2 {
            result[2 * row] = _mm256_unpacklo_epi8(rows[row], rows[row + LANE_BYTES / 2]);
            result[2 * row + 1] = _mm256_unpackhi_epi8(rows[row], rows[row + LANE_BYTES / 2]);
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_cpu_agrees_with_the_portable_code() {
        let mut tiles = [[[0; LANE_BYTES]; TILE_ITEMS]; 3];
        fastrand::Rng::with_seed(1).fill(tiles.as_flattened_mut().as_flattened_mut());
        let (mut planes, mut expected) = ([[0; TILE_ITEMS]; 80], [[0; TILE_ITEMS]; 80]);
        scatter(&tiles, &mut planes, 5);
        portable::scatter(&tiles, &mut expected, 5);
        assert_eq!((planes, planes[7 * 5 + 2][30]), (expected, tiles[2][30][7]));
        for gather in [gather, portable::gather] {
            let mut back = [[[0; LANE_BYTES]; TILE_ITEMS]; 3];
            gather(&planes, 5, &mut back);
            assert_eq!(back, tiles);
        }
    }
}
