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
    let check = |world: farside::world::World| {
        let (with, me) = (Communicator::new(world.team(), &Default::default()).unwrap(), world.rank().index());
        for count in [0, 1, 6, 7, 1024, 1025, 1365, 1366, 4095, 4096, 70_001, 200_001] {
            for (span, ranks) in [(Span::All, world.size()), (Span::Inclusive, me + 1), (Span::Exclusive(9), me)] {
                let mut data: Vec<_> = (0..count).map(|i| element(me, i)).collect();
                let place = data.as_mut_ptr();
                // SAFETY: the vector has `count` elements.
                unsafe { scan::fold(&with, ((), str::to_owned), span, (place, place), None, count, combine) }.unwrap();
                let expected = |i| (0..ranks).map(|rank| element(rank, i)).reduce(combine).unwrap_or(9);
                assert!(data.into_iter().eq((0..count).map(expected)), "{span:?} of {count}");
            }
        }
    };
    for nodes in [&[0, 1, 0][..], &[0, 0, 0], &[0, 1, 2], &[0, 1], &[0]] {
        ranks::world(nodes, check);
    }
}

#[test]
fn folds_whose_counts_differ_are_refused_whichever_way_each_would_go() {
    for nodes in [[0, 0], [0, 1]] {
        ranks::world(&nodes, |world| {
            let (with, me) = (Communicator::new(world.team(), &Default::default()).unwrap(), world.rank().index());
            for counts in [[1, 100], [100, 101], [100_000, 100], [100, 100]] {
                let mut data = vec![1u32; counts[me]];
                let (buffers, what) = ((data.as_ptr(), data.as_mut_ptr()), ((), str::to_owned));
                // SAFETY: the vector has that many elements.
                let done = unsafe { scan::fold(&with, what, Span::Inclusive, buffers, None, counts[me], |a, b| a + b) };
                let is_refused =
                    matches!(done, Err(Error::Usage(ref text)) if text.contains(&format!("{} u32", counts[0])));
                assert_eq!(
                    (is_refused, data[0]),
                    if counts[0] == counts[1] { (false, 1 + me as u32) } else { (true, 1) }
                );
            }
        });
    }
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
