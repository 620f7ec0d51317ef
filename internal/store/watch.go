package store

import "container/list"

// A watch sits in the list of every key that it still waits for, so a write touches only that key's watchers.
type watch struct {
	ready   func()
	pending map[string]*list.Element // its place in each of those lists
}

// Watch calls ready once, when all the keys are present: before it returns if they already are, else from the
// goroutine whose write supplied the last one, so ready must not block. The store is not locked during the call.
// A key that has been present since Watch was called still counts if it is then deleted.
//
// cancel ends the watch, and reports whether it prevented the call. If not, the call may still be under way.
func (s *Store) Watch(keys []string, ready func()) (cancel func() bool) {
	w := s.addWatch(keys, ready)
	if w == nil {
		ready()
		return func() bool { return false }
	}
	return func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		prevented := len(w.pending) > 0
		for key := range w.pending {
			s.removeWatch(w, key)
		}
		return prevented
	}
}

// Missing returns those of the keys that are not present, in the order given.
func (s *Store) Missing(keys []string) []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	var missing []string
	for _, key := range keys {
		if !s.present(key) {
			missing = append(missing, key)
		}
	}
	return missing
}

func (s *Store) present(key string) bool {
	_, ok := s.values[key]
	return ok || len(s.queues[key]) > 0
}

// addWatch returns a watch on the keys that are missing, or nil if none is.
func (s *Store) addWatch(keys []string, ready func()) *watch {
	s.mu.Lock()
	defer s.mu.Unlock()
	var w *watch
	for _, key := range keys {
		if s.present(key) {
			continue
		}
		if w == nil {
			w = &watch{ready: ready, pending: map[string]*list.Element{}}
		}
		if s.watchers[key] == nil {
			s.watchers[key] = list.New()
		}
		if w.pending[key] == nil {
			w.pending[key] = s.watchers[key].PushBack(w)
		}
	}
	return w
}

func (s *Store) removeWatch(w *watch, key string) {
	watchers := s.watchers[key]
	watchers.Remove(w.pending[key])
	delete(w.pending, key)
	if watchers.Len() == 0 {
		delete(s.watchers, key)
	}
}

// releaseOldest credits the key to its oldest watch, and appends that watch to ready if it now lacks nothing.
func (s *Store) releaseOldest(key string, ready []*watch) []*watch {
	w := s.watchers[key].Front().Value.(*watch)
	s.removeWatch(w, key)
	if len(w.pending) == 0 {
		ready = append(ready, w)
	}
	return ready
}

// notify must run after the store is unlocked.
func notify(ready []*watch) {
	for _, w := range ready {
		w.ready()
	}
}
