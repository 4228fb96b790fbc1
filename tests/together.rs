//! Checked allocation, and folds by any function.

#[path = "common/ranks.rs"]
mod ranks;

use farside::Error;
use farside::api::scan::{self, Span};
use farside::api::together;
use farside::collective::Communicator;
use farside::world::Heap;

#[test]
fn folds_go_from_the_left_in_rank_order() {
    let combine = |a: u32, b: u32| a.wrapping_mul(31) ^ b;
    let element = |rank: usize, i: usize| (i * 7 + rank * 1_000_003) as u32;
    ranks::world(&[0, 1, 0], |world| {
        let (with, me) = (Communicator::new(world.team(), &Default::default()).unwrap(), world.rank().index());
        for count in [0, 1, 6, 7, 1365, 1366, 70_001] {
            for (span, ranks) in [(Span::All, 3), (Span::Inclusive, me + 1), (Span::Exclusive(9), me)] {
                let mut data: Vec<_> = (0..count).map(|i| element(me, i)).collect();
                let place = data.as_mut_ptr();
                // SAFETY: the vector has `count` elements.
                unsafe { scan::fold(&with, ((), str::to_owned), span, (place, place), None, count, combine) }.unwrap();
                let expected = |i| (0..ranks).map(|rank| element(rank, i)).reduce(combine).unwrap_or(9);
                assert!(data.into_iter().eq((0..count).map(expected)), "{span:?} of {count}");
            }
        }
    });
}

#[test]
fn a_refused_allocation_or_free_leaves_the_heap_as_it_was() {
    ranks::world(&[0, 0], |world| {
        let with = Communicator::new(world.team(), &Default::default()).unwrap();
        let (heap, me) = (Heap::with_size(&world.team(), 4096).unwrap(), world.rank().index());
        let allocate = |bytes| together::allocate(&with, &heap, bytes, 16, |_| Ok(()));
        for odd in [0, 200, 1 << 20] {
            assert!(matches!(allocate([100, odd][me]), Err(Error::Usage(text)) if text.contains("100 on rank 0")));
        }
        assert!(matches!(allocate(4097), Err(Error::Exhausted(_))));
        assert_eq!([0, 2048, 2048].map(allocate), [Ok(None), Ok(Some(0)), Ok(Some(2048))]);
        assert!(matches!(together::free(&with, &heap, 2048 * me), Err(Error::Usage(_))));
        assert_eq!(together::free(&with, &heap, 0), Ok(()));
        assert!(matches!(together::free(&with, &heap, 0), Err(Error::Argument(_))));
    });
}
