package status

import (
	"path"
	"slices"

	"github.com/muster/muster/internal/lazy"
)

var (
	installed = lazy.Regexp(`/(site|dist)-packages/`)
	standard  = lazy.Regexp(`^<frozen |/lib(64)?/python3[\d.t]*/`)
	ofTorch   = lazy.Regexp(`-packages/torch/|/torch/(distributed|autograd|nn|utils|futures|cuda)/|/torch/_tensor\.py:`)
)

// plumbing is Python's own library, torch and muster.
func plumbing(frame string) bool {
	return standard().MatchString(frame) && !installed().MatchString(frame) || ofTorch().MatchString(frame) || musterPythonFile().MatchString(frame)
}

// Place picks from frames such as "/src/train.py:88", the innermost first, the one that the user would look at.
func Place(frames []string) string {
	frames = slices.DeleteFunc(slices.Clone(frames), plumbing)
	if len(frames) == 0 {
		return ""
	}
	own := slices.IndexFunc(frames, func(f string) bool { return !installed().MatchString(f) })
	return path.Base(frames[max(0, own)])
}

// PlaceOfMain is the Place of the main thread in what faulthandler has written.
func PlaceOfMain(dump string) string {
	var places []string
	if threads := faulthandlerThreads(dump); len(threads) > 0 {
		for _, f := range threads[0] {
			places = append(places, f.place)
		}
	}
	return Place(places)
}
