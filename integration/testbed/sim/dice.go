package sim

import "math/rand/v2"

// Dice makes a run's choices.
type Dice struct{ *rand.Rand }

// NewDice returns dice that give the same rolls for the same seed and stream.
func NewDice(seed int, stream uint64) Dice { return Dice{rand.New(rand.NewPCG(uint64(seed), stream))} }

// OneIn is true once in n rolls.
func (d Dice) OneIn(n int) bool { return d.IntN(n) == 0 }

// OneOf returns the zero value if there is no item.
func OneOf[T any](d Dice, items ...T) (item T) {
	if len(items) > 0 {
		item = items[d.IntN(len(items))]
	}
	return item
}

// Urn has things to pick, each as often as its weight says.
type Urn[T any] []T

// With adds a thing.
func (u Urn[T]) With(weight int, item T) Urn[T] {
	for range weight {
		u = append(u, item)
	}
	return u
}

// Pick returns one of the things.
func (u Urn[T]) Pick(d Dice) T { return OneOf(d, u...) }
