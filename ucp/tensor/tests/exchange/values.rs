//! What a tensor can hold, and the views of it.

use std::collections::BTreeMap;
use std::fmt::Debug;

use ucp_tensor::{Complex, Element, ElementType, Error, Tensor, bf16, f16};
use ucx_tests::{Setup, on_transports};

use crate::{Sides, exchange};

on_transports!(
    [shm, tcp],
    every_element_type_travels,
    dead_and_empty_tensors_differ,
    serialized_values_travel,
    an_offered_error_reaches_the_consumer,
);

fn every_element_type_travels(setup: Setup) {
    fn check<T: Element + PartialEq + Debug>(sides: &Sides, values: [T; 2]) {
        let tensor = sides.pass("x", sides.producer.pool().tensor(&[1, 2, 1], &values).unwrap());
        assert_eq!((tensor.element_type(), tensor.shape()), (T::TYPE, &[1, 2, 1][..]));
        assert_eq!(tensor.values(), Ok(&values[..]));
        let scalar = sides.pass("x", sides.producer.pool().scalar(values[1]).unwrap());
        assert_eq!((scalar.shape(), scalar.scalar()), (&[][..], Ok(values[1])));
    }
    let sides = Sides::new(setup);
    macro_rules! extremes {
        ($($type:ty),*) => { $(check(&sides, [<$type>::MIN, <$type>::MAX]);)* };
    }
    extremes!(u8, u16, u32, u64, i8, i16, i32, i64, f16, bf16, f32, f64);
    check(&sides, [false, true]);
    check(&sides, [Complex::new(1f32, 2.0), Complex::new(3.0, 4.0)]);
    check(&sides, [Complex::new(1f64, 2.0), Complex::new(3.0, 4.0)]);
}

fn dead_and_empty_tensors_differ(setup: Setup) {
    let sides = Sides::new(setup);
    let dead = sides.pass("x", Tensor::dead());
    assert!(dead.is_dead());
    assert_eq!(dead.values::<u8>(), Err(Error::Dead));
    let empty = sides.pass("x", sides.producer.pool().zeros(ElementType::F64, &[3, 0, 5]).unwrap());
    assert_eq!((empty.is_dead(), empty.shape()), (false, &[3, 0, 5][..]));
    assert_eq!(empty.values::<f64>(), Ok(&[][..]));
    assert_eq!(sides.consumer.pool().usage().registrations, 0);
}

fn serialized_values_travel(setup: Setup) {
    let sides = Sides::new(setup);
    let pool = sides.producer.pool();
    for count in [0, 3, 300] {
        let words: BTreeMap<_, _> = (0..count).map(|it| (format!("word {it}"), it)).collect();
        assert_eq!(sides.pass("x", pool.serialize(&words).unwrap()).deserialize(), Ok(words));
    }
    assert_eq!(sides.pass("x", pool.serialize(&()).unwrap()).deserialize(), Ok(()));
    let own = pool.tensor_of_bytes(ElementType::Serialized, &[2], b"one\ntwo").unwrap();
    let own = sides.pass("x", own);
    assert_eq!((own.shape(), own.bytes()), (&[2][..], &b"one\ntwo"[..]));
}

fn an_offered_error_reaches_the_consumer(setup: Setup) {
    let sides = Sides::new(setup);
    sides.pass("x", sides.producer.pool().scalar(1u8).unwrap());
    let long = format!("x{}", "é".repeat(5000));
    for (text, arrived) in [("no such\nlayer", "no such\nlayer"), (&long, &long[..4095])] {
        let offer = sides.producer.offer_error(1, "x", 7, text);
        let error = sides.finish(sides.request(1, "x")).unwrap_err();
        assert_eq!(error, Error::Offered { code: 7, message: arrived.into() });
        assert_eq!(sides.finish(offer), Ok(()));
    }
    assert_eq!(sides.consumer.pool().usage().used_bytes, 0);
}

#[test]
fn a_view_of_the_wrong_kind_is_an_error() {
    let exchange = exchange(Setup::loopback());
    let pool = exchange.pool();
    let mut pair = pool.tensor(&[2], &[1f32, 2.0]).unwrap();
    let flags = pool.tensor_of_bytes(ElementType::Bool, &[2], &[1, 2]).unwrap();
    let serialized = pool.serialize(&(1u8, 2u8)).unwrap();
    for (error, text) in [
        (pair.values::<i32>().unwrap_err(), "the tensor holds f32, not i32"),
        (pair.values_mut::<f64>().unwrap_err(), "the tensor holds f32, not f64"),
        (pair.scalar::<f32>().unwrap_err(), "bad value: shape [2] is not that of a scalar"),
        (pair.deserialize::<u8>().unwrap_err(), "the tensor holds f32, not a serialized value"),
        (flags.values::<bool>().unwrap_err(), "bad value: an element is no valid bool"),
        (serialized.deserialize::<u8>().unwrap_err(), "bad value: 1 bytes follow its end"),
    ] {
        assert_eq!(error.to_string(), text);
    }
    assert!(matches!(serialized.deserialize::<[u8; 3]>(), Err(Error::BadValue(_))));
}

#[test]
fn writing_copies_only_a_shared_buffer() {
    let exchange = exchange(Setup::loopback());
    drop(exchange.pool().tensor(&[2], &[7u64; 2]));
    let mut first = exchange.pool().zeros(ElementType::U64, &[2]).unwrap();
    let place = first.bytes().as_ptr();
    first.values_mut().unwrap()[0] = 1u64;
    let mut second = first.clone();
    drop(exchange);
    let write = move || second.values_mut().map(|values| values[1] = 2u64).map(|()| second);
    let second = std::thread::spawn(write).join().unwrap().unwrap();
    assert_eq!((first.values(), second.values()), (Ok(&[1u64, 0][..]), Ok(&[1u64, 2][..])));
    assert_eq!((first.bytes().as_ptr(), place.addr() % 64), (place, 0));
}

#[test]
fn arrays_keep_their_shape_whatever_their_layout() {
    use ucp_tensor::ndarray::{arr0, array};

    let sides = Sides::new(Setup::shm());
    let (pool, matrix) = (sides.producer.pool(), array![[1f32, 2.0, 3.0], [4.0, 5.0, 6.0]]);
    for array in [matrix.view(), matrix.t(), matrix.view().split_at(ndarray::Axis(1), 0).0] {
        let tensor = sides.pass("x", pool.tensor_of_array(&array).unwrap());
        assert_eq!(tensor.view::<f32>().unwrap(), array.into_dyn());
    }
    let mut tensor = pool.tensor_of_array(&matrix.t()).unwrap();
    tensor.view_mut().unwrap()[[2, 0]] = 9f32;
    assert_eq!(tensor.values(), Ok(&[1f32, 4.0, 2.0, 5.0, 9.0, 6.0][..]));
    assert_eq!(pool.scalar(1u8).unwrap().view::<u8>().unwrap(), arr0(1).into_dyn());
    assert!(matches!(tensor.view::<u32>(), Err(Error::WrongType { .. })));
}
