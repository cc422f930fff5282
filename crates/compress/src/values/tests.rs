use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

/// Returns the bytes of the strands.
fn round_trip(kind: ValueKind, bytes: &[u8], coding: Coding) -> usize {
    let (mut buffer, mut coder, mut strands) =
        (ValueBuffer::new(kind), ValueCoder::default(), Strands::default());
    buffer.push_bytes(bytes);
    coder.encode(&buffer, coding, &mut strands);
    let (mut reader, mut back) = (strands.reader(), ValueBuffer::new(kind));
    coder.decode(&mut reader, &mut bytes.len(), &mut back).unwrap();
    assert_eq!((back.bytes(), reader.finish()), (bytes, Ok(())), "{coding:?}");
    strands.total_bytes()
}

fn any_coding() -> impl Strategy<Value = Coding> {
    (0..5u8).prop_map(|it| Coding::from_repr(it).unwrap())
}

fn any_number() -> impl Strategy<Value = u64> {
    prop_oneof![
        20 => (-5..40i64).prop_map(|it| (it * 3_000) as u64),
        1 => any::<u64>(),
        1 => Just(1 << 63),
    ]
}

fn any_float() -> impl Strategy<Value = f64> {
    prop_oneof![20 => (-999..999).prop_map(|it| f64::from(it) / 10.0), 1 => proptest::num::f64::ANY]
}

#[test]
fn what_numbers_share_takes_no_room() {
    let planes = |values: &mut dyn Iterator<Item = u64>, coding| {
        let bytes = Vec::from_iter(values.take(1000).flat_map(u64::to_le_bytes));
        round_trip(ValueKind::Number(8), &bytes, coding) / 1000
    };
    let random = || std::iter::successors(Some(1u64), |it| Some((it * 75 + 74) % 65_537));
    assert_eq!(planes(&mut (5 << 40..).step_by(7), Coding::Direct), 0);
    assert_eq!(
        planes(&mut random().map(|it| (800_000_000 + it % 200) * 1_000_000), Coding::Direct),
        1
    );
    assert_eq!(
        planes(&mut random().map(|it| ((it % 200) as f64 / 100.0).to_bits()), Coding::Decimal),
        1
    );
    assert_eq!(
        planes(&mut random().map(|it| (1.0 / (it % 20) as f64).to_bits()), Coding::Dictionary),
        1
    );
}

proptest! {
    #[test]
    fn any_numbers_come_back(values in vec(any_number(), 0..400), width in 0..4u8, coding in any_coding()) {
        let bytes = values.iter().flat_map(|it| it.to_le_bytes().into_iter().take(1 << width));
        round_trip(ValueKind::Number(1 << width), &Vec::from_iter(bytes), coding);
    }

    #[test]
    fn any_floats_come_back(values in vec(any_float(), 1..200)) {
        let doubles = Vec::from_iter(values.iter().flat_map(|it| it.to_le_bytes()));
        let singles = Vec::from_iter(values.iter().flat_map(|it| (*it as f32).to_le_bytes()));
        round_trip(ValueKind::Number(8), &doubles, Coding::Decimal);
        round_trip(ValueKind::Number(4), &singles, Coding::Decimal);
    }

    #[test]
    fn any_texts_come_back(texts in vec("(ab){0,3}|(a{70}|\\x00){0,2}[ab]{0,2}", 0..200), short_max in 0..127usize, coding in any_coding()) {
        let with_header = |text: &String| match text.len() {
            7 => [&[1, 18][..], &[7; 16]].concat(),
            short if short < short_max => [&[(short as u8 + 1) << 1 | 1], text.as_bytes()].concat(),
            long => [&((long as u32 + 4) << 2).to_le_bytes(), text.as_bytes()].concat(),
        };
        round_trip(ValueKind::Varlena, &Vec::from_iter(texts.iter().flat_map(with_header)), coding);
        let digits = texts.iter().flat_map(|it| [&[(it.len() % 5 * 2 + 1) as u8 * 2 + 1], &[it.len() as u8; 8][..it.len() % 5 * 2]].concat());
        round_trip(ValueKind::Varlena, &Vec::from_iter(digits), Coding::Digits);
    }
}
