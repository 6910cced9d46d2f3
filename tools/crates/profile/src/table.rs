// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tables that only grow, and the 32-bit handles that index them.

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
    /// An [`Event`](crate::Event).
    EventId,
    /// A [`Process`](crate::Process).
    ProcessId,
    /// A [`Thread`](crate::Thread).
    ThreadId,
    /// A [`File`](crate::File).
    FileId,
    /// A [`Function`](crate::Function).
    FunctionId,
    /// A [`Location`](crate::Location).
    LocationId,
    /// A stack in [`Stacks`](crate::Stacks).
    StackId,
}

/// Rows of `T`, numbered by `I`. A reader checks the IDs in its input, so views may index freely.
#[derive(Clone, Debug, PartialEq)]
pub struct Table<I, T>(Vec<T>, PhantomData<I>);

impl<I, T> Default for Table<I, T> {
    fn default() -> Self {
        Self(Vec::new(), PhantomData)
    }
}

impl<I: Id, T> Table<I, T> {
    /// Adds a row.
    pub fn push(&mut self, row: T) -> I {
        self.0.push(row);
        I::from_index(self.0.len() - 1)
    }

    /// The row, if there is one.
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
