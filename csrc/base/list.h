// A doubly linked list whose nodes are members of its items, so that nothing is allocated.
#pragma once

namespace mpicoll {

template <class Item>
struct Node {
    explicit Node(Item* item = nullptr) : item(item) {}
    Node(const Node&) = delete;

    bool linked() const { return next != this; }
    void unlink() {
        previous->next = next;
        next->previous = previous;
        next = previous = this;
    }
    void link_before(Node& other) {
        previous = other.previous;
        next = &other;
        previous->next = other.previous = this;
    }

    Node *previous = this, *next = this;
    Item* item;
};

template <class Item>
class List {
  public:
    bool empty() const { return !head_.linked(); }
    // Null if the list is empty.
    Item* front() const { return head_.next->item; }
    void push_back(Node<Item>& node) { node.link_before(head_); }
    void push_front(Node<Item>& node) { node.link_before(*head_.next); }

    // `visit` may unlink the item that it is given, but no other.
    template <class Visit>
    void for_each(Visit visit) const {
        for (Node<Item>*node = head_.next, *next; node->item; node = next) {
            next = node->next;
            visit(*node->item);
        }
    }

    template <class Test>
    Item* find(Test test) const {
        Node<Item>* node = head_.next;
        while (node->item && !test(*node->item)) node = node->next;
        return node->item;
    }

  private:
    Node<Item> head_;
};

}  // namespace mpicoll
