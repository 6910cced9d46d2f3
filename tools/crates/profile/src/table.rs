// SPDX-License-Identifier: MIT OR Apache-2.0

//! The tables of a profile, and the 32-bit IDs that index them. Each table has its own type of ID,
//! so the compiler refuses an ID that is used on the wrong table.

use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

/// A row number in a [`Table`].
pub trait Id: Copy {
    /// The ID of row `index`.
    fn from_index(index: usize) -> Self;
    /// The row number.
    fn index(self) -> usize;
}

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u32);

        impl Id for $name {
            #[inline]
            fn from_index(index: usize) -> Self {
                Self(index as u32)
            }

            #[inline]
            fn index(self) -> usize {
                self.0 as usize
            }
        }
    )*};
}

ids! {
    /// The ID of an [`Event`](crate::Event).
    EventId,
    /// The ID of a [`Process`](crate::Process).
    ProcessId,
    /// The ID of a [`Thread`](crate::Thread).
    ThreadId,
    /// The ID of a [`File`](crate::File).
    FileId,
    /// The ID of a [`Function`](crate::Function).
    FunctionId,
    /// The ID of a [`Location`](crate::Location).
    LocationId,
    /// The ID of a stack in [`Stacks`](crate::Stacks).
    StackId,
}

/// A list of rows of type `T`, indexed by IDs of type `I`.
///
/// An ID stays valid unless there is a [`Sweep`](crate::Sweep). Indexing with an unknown ID panics.
/// Readers therefore check every ID that they take from their input, and views may index without
/// checking.
#[derive(Clone, Debug, PartialEq)]
pub struct Table<I, T>(Vec<T>, PhantomData<I>);

impl<I, T> Default for Table<I, T> {
    fn default() -> Self {
        Self(Vec::new(), PhantomData)
    }
}

impl<I: Id, T> Table<I, T> {
    /// Adds a row and returns its ID.
    pub fn push(&mut self, row: T) -> I {
        self.0.push(row);
        I::from_index(self.0.len() - 1)
    }

    /// The ID of the first row that `is_same` as `row`. If there is none, `row` is added.
    pub fn find_or_push(&mut self, row: T, is_same: impl Fn(&T, &T) -> bool) -> I {
        let known = self.0.iter().position(|known| is_same(known, &row));
        known.map_or_else(|| self.push(row), I::from_index)
    }

    pub(crate) fn retain(&mut self, kept: impl FnMut(&mut T) -> bool) {
        self.0.retain_mut(kept);
    }

    /// Returns the row with this ID, or `None` if there is no such row.
    pub fn get(&self, id: I) -> Option<&T> {
        self.0.get(id.index())
    }

    /// Every row, in the order of their IDs.
    pub fn rows(&self) -> &[T] {
        &self.0
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Every row with its ID.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (I, &T)> + ExactSizeIterator {
        let rows = self.0.iter().enumerate();
        rows.map(|(index, row)| (I::from_index(index), row))
    }
}

impl<I: Id, T> Index<I> for Table<I, T> {
    type Output = T;

    fn index(&self, id: I) -> &T {
        &self.0[id.index()]
    }
}

impl<I: Id, T> IndexMut<I> for Table<I, T> {
    fn index_mut(&mut self, id: I) -> &mut T {
        &mut self.0[id.index()]
    }
}
