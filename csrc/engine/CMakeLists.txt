mpicoll_extension(engine
  arena.cpp direct.cpp fold.cpp job.cpp network.cpp node.cpp reductions.cpp stream.cpp
  python/across.cpp python/lane.cpp python/lane_moves.cpp python/lane_reductions.cpp
  python/mail.cpp python/mail_across.cpp python/module.cpp python/moves_across.cpp
  python/node_type.cpp python/route.cpp python/shortcut.cpp python/stand_ins.cpp)
target_link_libraries(engine PRIVATE copy_kernels)
